#include "frontend/json/api_error.h"

#include "text/stream_decoder.h"

namespace moebius {
namespace {

std::string_view anthropic_type_of(HttpStatus status) {
  switch (status) {
    case HttpStatus::kUnauthorized:
      return "authentication_error";
    case HttpStatus::kForbidden:
      return "permission_error";
    case HttpStatus::kNotFound:
      return "not_found_error";
    case HttpStatus::kRequestTimeout:
      return "timeout_error";
    case HttpStatus::kContentTooLarge:
    case HttpStatus::kHeadTooLarge:
      return "request_too_large";
    case HttpStatus::kTooManyRequests:
      return "rate_limit_error";
    case HttpStatus::kUnavailable:
      return "overloaded_error";
    default:
      return status < HttpStatus::kInternalError ? "invalid_request_error" : "api_error";
  }
}

}  // namespace

ApiError ApiError::in_field(std::string_view field, std::string_view complaint) {
  return {HttpStatus::kBadRequest, std::string("`").append(field).append("` ").append(complaint), field};
}

void ApiError::write_member(JsonWriter& json) const {
  const auto string_or_null = [&json](std::string_view text) { text.empty() ? json.null() : json.string(text); };
  json.key("error").begin_object();
  json.key("message").string(to_valid_utf8(what()));  // it may quote the request
  json.key("type").string(status_ < HttpStatus::kInternalError ? "invalid_request_error" : "server_error");
  json.key("param");
  string_or_null(field_);
  json.key("code");
  string_or_null(code_);
  json.end_object();
}

std::string ApiError::json(ErrorForm form) const {
  std::string out;
  JsonWriter json(out);
  if (form == ErrorForm::kOpenAi) {
    write_member(json.begin_object());
  } else {
    // Anthropic's clients know this one by its first words.
    const std::string lead = is_beyond_context() ? "prompt is too long: " : "";
    json.begin_object().key("type").string("error").key("error").begin_object();
    json.key("type").string(anthropic_type_of(status_));
    json.key("message").string(lead + to_valid_utf8(what()));
    if (!code_.empty()) {
      json.key("details").begin_object().key("error_code").string(code_).end_object();
    }
    json.end_object();
  }
  json.end_object();
  return out;
}

}  // namespace moebius
