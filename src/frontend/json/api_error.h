// Why a request was not served, in OpenAI's error form.
#pragma once

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/responder.h"
#include "frontend/json/json_writer.h"

namespace moebius {

class ApiError : public Error {
 public:
  // `field` names the part of the request at fault, and `code` is OpenAI's name for the error; either may be empty.
  ApiError(HttpStatus status, const std::string& message, std::string_view field = {}, std::string_view code = {})
      : Error(message), status_(status), field_(field), code_(code) {}

  // A 400 that reads "`field` complaint".
  static ApiError in_field(std::string_view field, std::string_view complaint);
  // A ContextOverflow, with the code that clients know it by.
  static ApiError beyond_context(const Error& overflow, std::string_view field) {
    return {HttpStatus::kBadRequest, overflow.what(), field, "context_length_exceeded"};
  }
  // `reason` is the engine's, as in its status.
  static ApiError unavailable(const std::string& unavailable_reason) {
    return {HttpStatus::kUnavailable, "the engine cannot generate: " + unavailable_reason, {}, "engine_hindered"};
  }

  [[nodiscard]] HttpStatus status() const { return status_; }
  // The member `error` of an object.
  void write_member(JsonWriter& json) const;
  [[nodiscard]] std::string json() const;
  void send(Responder& responder) const { responder.respond(status_, json()); }

 private:
  HttpStatus status_;
  std::string field_;
  std::string code_;
};

}  // namespace moebius
