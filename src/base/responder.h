// How a reply leaves the front end, which so needs to know nothing of sockets.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace moebius {

enum class HttpStatus : std::uint16_t {
  kOk = 200,
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kMethodNotAllowed = 405,
  kRequestTimeout = 408,
  kConflict = 409,
  kContentTooLarge = 413,
  kTooManyRequests = 429,
  kHeadTooLarge = 431,
  kInternalError = 500,
  kNotImplemented = 501,
  kUnavailable = 503,
};

// The way back to the client of one request. Any thread may call it, and no call blocks. A reply is one respond(), or
// one begin_events() and then send_events() until `last`. What is sent to a client that has left is dropped.
class Responder {
 public:
  virtual ~Responder() = default;

  virtual void respond(HttpStatus status, std::string json) = 0;
  virtual void begin_events() = 0;
  virtual void send_events(std::string events, bool last) = 0;
  // Whether events are piling up unsent.
  [[nodiscard]] virtual bool is_behind() const { return false; }

  // Calls `callback`, once, if the client leaves or the server stops before the reply ends, or has done so already.
  virtual void on_abandon(std::function<void()> callback) = 0;

  // Runs `work` on this connection's thread, which it shares with many others: microseconds only.
  virtual void run_quick(std::function<void()> work) = 0;
};

}  // namespace moebius
