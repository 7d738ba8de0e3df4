// Why a request was not served, in the form that its API gives errors.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/responder.h"
#include "frontend/json/json_writer.h"

namespace moebius {

enum class ErrorForm : std::uint8_t { kOpenAi, kAnthropic };

class ApiError : public Error {
 public:
  // `field` names the part of the request at fault, and `code` is what clients know the error by; either may be empty.
  ApiError(HttpStatus status, const std::string& message, std::string_view field = {}, std::string_view code = {})
      : Error(message), status_(status), field_(field), code_(code) {}

  // A 400 that reads "`field` complaint".
  static ApiError in_field(std::string_view field, std::string_view complaint);
  // A ContextOverflow, with the code that clients know it by.
  static ApiError beyond_context(const Error& overflow, std::string_view field) {
    return {HttpStatus::kBadRequest, overflow.what(), field, kBeyondContext};
  }
  // `reason` is the engine's, as in its status.
  static ApiError unavailable(const std::string& unavailable_reason) {
    return {HttpStatus::kUnavailable, "the engine cannot generate: " + unavailable_reason, {}, "engine_hindered"};
  }

  [[nodiscard]] HttpStatus status() const { return status_; }
  [[nodiscard]] const std::string& field() const { return field_; }
  [[nodiscard]] const std::string& code() const { return code_; }
  [[nodiscard]] bool is_beyond_context() const { return code_ == kBeyondContext; }

  // The member `error` of an object, in OpenAI's form.
  void write_member(JsonWriter& json) const;
  [[nodiscard]] std::string json(ErrorForm form = ErrorForm::kOpenAi) const;
  void send(Responder& responder, ErrorForm form = ErrorForm::kOpenAi) const { responder.respond(status_, json(form)); }

 private:
  static constexpr std::string_view kBeyondContext = "context_length_exceeded";

  HttpStatus status_;
  std::string field_;
  std::string code_;
};

}  // namespace moebius
