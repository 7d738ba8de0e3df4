// Frames a connection's replies as HTTP/1.1, and holds their bytes until the socket takes them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "http/server.h"

namespace moebius {

// What a request allows of its reply.
struct ReplyFraming {
  bool keep_alive = true;
  bool chunked = true;
  bool head_only = false;
};

class Outbox {
 public:
  // `fields` are whole lines for its head, whatever the reply turns out to be.
  void begin_reply(ReplyFraming framing, std::string request_id, std::string fields);
  void close_after_reply() { framing_.keep_alive = false; }

  void write_continue() { bytes_ += "HTTP/1.1 100 Continue\r\n\r\n"; }
  void write_whole(HttpStatus status, std::string_view fields, std::string_view body);
  void write_events_head();
  void write_events(std::string_view events, bool last);

  [[nodiscard]] bool keeps_alive() const { return framing_.keep_alive; }
  [[nodiscard]] const std::string& request_id() const { return request_id_; }
  [[nodiscard]] std::optional<HttpStatus> status() const { return status_; }

  [[nodiscard]] std::string_view unsent() const { return std::string_view(bytes_).substr(sent_bytes_); }
  void mark_sent(std::size_t bytes);
  // Forgets what is unsent, and gives the memory back.
  void release();

 private:
  void write_head(HttpStatus status, std::string_view fields);
  void write_chunk(std::string_view data);

  ReplyFraming framing_;
  std::string request_id_;
  std::string fields_;
  std::optional<HttpStatus> status_;
  std::string bytes_;
  std::size_t sent_bytes_ = 0;
};

}  // namespace moebius
