#include "session.h"

#include <unistd.h>

#include <mutex>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <utility>

#include "launch/logging.h"

namespace moebius::python {

// Starting and stopping an engine change a thread's current GPU, so both are kept off the caller's.

Session::Session(const LaunchOptions& options) : process_(getpid()) {
  log_to_standard_error(options.log_level);
  std::packaged_task load([state = state_, options] { state->load(options); });
  loading_ = load.get_future();
  std::thread(std::move(load)).detach();
}

void Session::State::load(LaunchOptions launch) {
  const auto give_up_if_closing = [this] {
    if (closing) {
      throw std::runtime_error("the LLM was closed while it loaded");
    }
  };
  auto [backend, folder] = prepare_launch(launch);
  Progress& progress = launch.engine.runtime.progress;
  progress = [give_up_if_closing, show = progress](std::string_view job, std::uint64_t done, std::uint64_t total) {
    give_up_if_closing();
    show(job, done, total);
  };

  const std::unique_lock lock(mutex);
  give_up_if_closing();
  auto fresh = std::make_unique<Loaded>();
  fresh->model = read_served_model(launch.model, folder, launch.model_options(), launch.chat);
  fresh->has_cards = !backend->uses_host_memory();
  fresh->engine = std::make_unique<Engine>(std::move(backend), fresh->model.spec, std::move(launch.engine));
  loaded = std::move(fresh);
}

Loaded& Session::State::loaded_or_throw() {
  if (!loaded) {
    throw std::runtime_error("the LLM is closed");
  }
  return *loaded;
}

void Session::require_own_process() const {
  if (getpid() != process_) {
    throw std::runtime_error("an LLM's threads do not survive a fork: make one in the process that uses it");
  }
}

Outcome Session::ask(const std::function<void(Engine&, DoneCallback)>& command) const {
  const auto promise = std::make_shared<std::promise<void>>();
  Outcome outcome = promise->get_future();
  use([&](Loaded& loaded) {
    command(*loaded.engine, [promise](const std::optional<std::string>& refusal) {
      refusal ? promise->set_exception(std::make_exception_ptr(std::runtime_error(*refusal))) : promise->set_value();
    });
  });
  return outcome;
}

void Session::close() {
  if (getpid() != process_) {
    std::ignore = state_->loaded.release();  // there are no threads to join
    return;
  }
  state_->closing = true;
  const std::unique_lock lock(state_->mutex);
  if (state_->loaded) {
    state_->loaded->workers.stop();
    std::thread([this] { state_->loaded.reset(); }).join();
  }
}

}  // namespace moebius::python
