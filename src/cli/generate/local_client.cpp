#include "cli/generate/local_client.h"

#include <spdlog/spdlog.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <utility>

#include "frontend/generation/formatted_reply.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_fields.h"
#include "frontend/openai/request.h"

namespace moebius {

// Stands in for a connection's thread.
class LocalClient::Tasks {
 public:
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  std::function<void()> take() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
};

class LocalClient::Exchange final : public Responder {
 public:
  Exchange(Tasks& tasks, LocalHandlers handlers) : tasks_(tasks), handlers_(std::move(handlers)) {}

  void report_read(std::size_t choices) { tasks_.post(std::bind_front(handlers_.on_read, choices)); }

  void respond(HttpStatus status, std::string json) override {
    tasks_.post(std::bind_front(handlers_.on_reply, status, std::move(json)));
  }
  void begin_events() override {}
  void send_events(std::string events, bool last) override {
    tasks_.post(std::bind_front(handlers_.on_events, std::move(events), last));
  }
  void on_abandon(std::function<void()> /*callback*/) override {}  // this client leaves only with the engine
  void run_quick(std::function<void()> work) override { tasks_.post(std::move(work)); }

 private:
  Tasks& tasks_;
  const LocalHandlers handlers_;
};

LocalClient::LocalClient(std::unique_ptr<Engine> engine, ServedModel model)
    : model_(std::move(model)), tasks_(std::make_unique<Tasks>()), engine_(std::move(engine)) {}

LocalClient::~LocalClient() {
  if (const auto failure = engine_->status().failure) {
    spdlog::error("the engine failed: {}", *failure);
    std::_Exit(EXIT_FAILURE);
  }
  workers_.stop();
}

void LocalClient::send(Endpoint endpoint, std::string body, LocalHandlers handlers) {
  const auto exchange = std::make_shared<Exchange>(*tasks_, std::move(handlers));
  const auto read = endpoint == Endpoint::kChat ? read_chat_request : read_completion_request;
  const std::size_t bytes = body.size();
  workers_.post(TaskKind::kRead, bytes, [this, exchange, read, body = std::move(body)] {
    bool was_read = false;
    const auto refuse = [&](const ApiError& error) {
      if (!was_read) {
        exchange->report_read(0);
      }
      error.send(*exchange);
    };
    try {
      GenerationRequest parsed = read(body, model_, engine_->capacity().max_request_tokens);
      exchange->report_read(parsed.requests.size());
      was_read = true;
      std::shared_ptr<ReplySink> sink = make_formatted_reply(parsed, exchange);
      start_generation(*engine_, model_, workers_, std::move(parsed), std::move(sink));
    } catch (const ApiError& error) {
      refuse(error);
    } catch (const std::exception& error) {
      refuse({HttpStatus::kBadRequest, error.what()});
    }
  });
}

void LocalClient::advance() { tasks_->take()(); }

std::string error_message_in(const std::string& json) {
  return std::string(RequestFields(*parse_object(json)).object("error").required_string("message"));
}

}  // namespace moebius
