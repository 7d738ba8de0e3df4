#include "http/outbox.h"

#include <array>
#include <charconv>
#include <utility>

namespace moebius {
namespace {

// With the fields that go with the status.
std::string_view status_lines(HttpStatus status) {
  switch (status) {
    case HttpStatus::kOk:
      return "200 OK\r\n";
    case HttpStatus::kBadRequest:
      return "400 Bad Request\r\n";
    case HttpStatus::kUnauthorized:
      return "401 Unauthorized\r\nWWW-Authenticate: Bearer\r\n";
    case HttpStatus::kForbidden:
      return "403 Forbidden\r\n";
    case HttpStatus::kNotFound:
      return "404 Not Found\r\n";
    case HttpStatus::kMethodNotAllowed:
      return "405 Method Not Allowed\r\n";
    case HttpStatus::kRequestTimeout:
      return "408 Request Timeout\r\n";
    case HttpStatus::kConflict:
      return "409 Conflict\r\n";
    case HttpStatus::kContentTooLarge:
      return "413 Content Too Large\r\n";
    case HttpStatus::kTooManyRequests:
      return "429 Too Many Requests\r\nRetry-After: 1\r\n";
    case HttpStatus::kHeadTooLarge:
      return "431 Request Header Fields Too Large\r\n";
    case HttpStatus::kNotImplemented:
      return "501 Not Implemented\r\n";
    case HttpStatus::kUnavailable:
      return "503 Service Unavailable\r\n";
    case HttpStatus::kInternalError:
      break;
  }
  return "500 Internal Server Error\r\n";
}

}  // namespace

void Outbox::begin_reply(ReplyFraming framing, std::string request_id, std::string fields) {
  framing_ = framing;
  request_id_ = std::move(request_id);
  fields_ = std::move(fields);
  status_.reset();
}

void Outbox::write_whole(HttpStatus status, std::string_view fields, std::string_view body) {
  write_head(status, std::string(fields).append("Content-Length: ").append(std::to_string(body.size())).append("\r\n"));
  if (!framing_.head_only) {
    bytes_ += body;
  }
}

void Outbox::write_events_head() {
  framing_.keep_alive = framing_.keep_alive && framing_.chunked;
  // Without the last of these, nginx holds events back until its buffer is full.
  const std::string fields =
      "Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
  write_head(HttpStatus::kOk, framing_.chunked ? fields + "Transfer-Encoding: chunked\r\n" : fields);
}

void Outbox::write_events(std::string_view events, bool last) {
  if (!events.empty()) {
    write_chunk(events);
  }
  if (last) {
    write_chunk({});
  }
}

// Moving the rest down only once half is sent keeps the cost linear for a reader that never catches up.
void Outbox::mark_sent(std::size_t bytes) {
  sent_bytes_ += bytes;
  if (2 * sent_bytes_ >= bytes_.size()) {
    bytes_.erase(0, std::exchange(sent_bytes_, 0));
  }
}

void Outbox::release() {
  std::string().swap(bytes_);
  sent_bytes_ = 0;
}

void Outbox::write_head(HttpStatus status, std::string_view fields) {
  status_ = status;
  bytes_.append("HTTP/1.1 ").append(status_lines(status)).append(fields).append("X-Content-Type-Options: nosniff\r\n");
  bytes_ += fields_;
  if (!request_id_.empty()) {
    bytes_.append("X-Request-Id: ").append(request_id_).append("\r\n");
  }
  bytes_.append(framing_.keep_alive ? "Connection: keep-alive\r\n\r\n" : "Connection: close\r\n\r\n");
}

void Outbox::write_chunk(std::string_view data) {
  if (!framing_.chunked) {
    bytes_ += data;
    return;
  }
  std::array<char, 16> size{};
  bytes_.append(size.data(), std::to_chars(size.data(), size.data() + size.size(), data.size(), 16).ptr);
  bytes_.append("\r\n").append(data).append("\r\n");
}

}  // namespace moebius
