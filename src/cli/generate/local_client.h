// Puts the API's requests to an engine in this process: the server's reading and formatting, without a port.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/responder.h"
#include "engine/engine.h"
#include "frontend/generation/workers.h"
#include "frontend/model/served_model.h"

namespace moebius {

enum class Endpoint : std::uint8_t { kCompletions, kChat };

struct LocalHandlers {
  // First of all, once the request has been read. One that was refused may have no choices.
  std::function<void(std::size_t choices)> on_read = [](std::size_t) {};
  // A whole reply, or an error.
  std::function<void(HttpStatus, const std::string& json)> on_reply;
  // Whole events of a stream, in place of that. Needed only if the request asks for one.
  std::function<void(const std::string& events, bool last)> on_events;
};

// For one thread, which runs the handlers.
class LocalClient {
 public:
  LocalClient(std::unique_ptr<Engine> engine, ServedModel model);
  // Cancels open requests. If the engine has failed, it ends the process with status 1: a stuck rank is never joined.
  ~LocalClient();

  [[nodiscard]] const Engine& engine() const { return *engine_; }
  [[nodiscard]] const ServedModel& model() const { return model_; }

  // Returns at once.
  void send(Endpoint endpoint, std::string body, LocalHandlers handlers);
  // Waits for a piece of an open request's work and does it, which may call a handler. What that throws passes through.
  void advance();

 private:
  class Tasks;
  class Exchange;

  const ServedModel model_;
  const std::unique_ptr<Tasks> tasks_;
  Workers workers_;
  const std::unique_ptr<Engine> engine_;  // last, since its callbacks use the others until it has gone
};

// `json` is an error in OpenAI's form.
std::string error_message_in(const std::string& json);

}  // namespace moebius
