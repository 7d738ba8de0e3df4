#include "frontend/json/api_error.h"

#include "text/stream_decoder.h"

namespace moebius {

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

std::string ApiError::json() const {
  std::string out;
  JsonWriter json(out);
  write_member(json.begin_object());
  json.end_object();
  return out;
}

}  // namespace moebius
