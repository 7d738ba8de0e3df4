// An engine and its model on Python's behalf, from loading to closing. Nothing here touches a Python object or waits
// for the engine, so the caller can do without the GIL and attend to signals.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <shared_mutex>

#include "engine/engine.h"
#include "frontend/generation/workers.h"
#include "frontend/model/served_model.h"
#include "launch/launch.h"

namespace moebius::python {

// Ready once something that was asked for is done. It holds an exception if it was refused.
using Outcome = std::shared_future<void>;

struct Loaded {
  ServedModel model;
  Workers workers;
  bool has_cards = false;
  std::unique_ptr<Engine> engine;  // last, since its callbacks use the others until it has gone
};

class Session {
 public:
  // Loading goes on in the background.
  explicit Session(const LaunchOptions& options);
  ~Session() { close(); }

  [[nodiscard]] const Outcome& loading() const { return loading_; }

  // Calls `work` with what was loaded, which stays meanwhile. Throws if the session is closed.
  template <typename Work>
  auto use(Work work) const {
    require_own_process();
    const std::shared_lock lock(state_->mutex);
    return work(state_->loaded_or_throw());
  }

  template <typename Work>
  void use_if_open(Work work) const {
    const std::shared_lock lock(state_->mutex);
    if (state_->loaded) {
      work(*state_->loaded);
    }
  }

  // Calls `command` with the engine and the callback to give it.
  [[nodiscard]] Outcome ask(const std::function<void(Engine&, DoneCallback)>& command) const;

  // Ends open requests, and returns once the memory is free. A download cannot be stopped, and is left to finish.
  void close();

 private:
  struct State {
    Loaded& loaded_or_throw();
    void load(LaunchOptions launch);

    std::atomic<bool> closing = false;
    std::shared_mutex mutex;
    std::unique_ptr<Loaded> loaded;
  };

  void require_own_process() const;

  const pid_t process_;
  std::shared_ptr<State> state_ = std::make_shared<State>();
  Outcome loading_;
};

}  // namespace moebius::python
