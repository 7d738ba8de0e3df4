// Reads one request from bytes, within the limits. It knows no socket, and hides Beast.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "base/error.h"
#include "http/budget.h"
#include "http/outbox.h"
#include "http/server.h"

namespace moebius {

// After one of these, nothing more can be read from the connection.
class UnreadableRequest : public Error {
 public:
  UnreadableRequest(HttpStatus status, const std::string& cause) : Error(cause), status_(status) {}

  [[nodiscard]] HttpStatus status() const { return status_; }

 private:
  HttpStatus status_;
};

class RequestParser {
 public:
  RequestParser(const HttpLimits& limits, ByteBudget& budget);
  ~RequestParser();

  // Erases from `inbox` what it has used. It pauses after the head. Throws an UnreadableRequest.
  void parse(std::string& inbox);

  [[nodiscard]] std::size_t received_bytes() const { return parsed_bytes_ + unparsed_bytes_; }
  [[nodiscard]] bool has_head() const;
  [[nodiscard]] bool is_done() const;
  // As much of it as has been read.
  [[nodiscard]] HttpHead head() const;

  // These need the head.
  [[nodiscard]] ReplyFraming framing() const;
  [[nodiscard]] bool awaits_continue() const;
  void discard_body();

  [[nodiscard]] HttpBody take_body();

 private:
  struct Beast;

  const HttpLimits& limits_;
  std::unique_ptr<Beast> beast_;
  std::shared_ptr<ByteBudget::Lease> lease_;
  std::size_t parsed_bytes_ = 0;
  std::size_t unparsed_bytes_ = 0;
  std::size_t head_bytes_ = 0;
};

}  // namespace moebius
