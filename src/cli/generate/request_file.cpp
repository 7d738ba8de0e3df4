#include "cli/generate/request_file.h"

#include <format>
#include <utility>

#include "frontend/json/api_error.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"

namespace moebius {
namespace {

Endpoint endpoint_of_batch_line(const RequestFields& line) {
  if (line.string("method").value_or("POST") != "POST") {
    line.reject("method", "must be POST");
  }
  const std::string_view url = line.required_string("url");
  if (url != "/v1/completions" && url != "/v1/chat/completions") {
    line.reject("url", "must be /v1/completions or /v1/chat/completions, not " + excerpt(url));
  }
  return url == "/v1/completions" ? Endpoint::kCompletions : Endpoint::kChat;
}

Endpoint endpoint_of_bare_line(const RequestFields& line) {
  const bool is_chat = line.find("messages") != nullptr;
  if (is_chat == (line.find("prompt") != nullptr)) {
    throw ApiError(HttpStatus::kBadRequest, "the line must have one of `prompt`, `messages` and `body`");
  }
  return is_chat ? Endpoint::kChat : Endpoint::kCompletions;
}

// Of a repeated key, the last value counts.
std::string whole_reply_body(const Json& defaults, const Json& given) {
  std::string body;
  JsonWriter json(body);
  json.begin_object();
  for (const Json* object : {&defaults, &given}) {
    for (const auto& [name, value] : members_of(*object)) {
      if (kind_of(*value) != JsonKind::kNull) {
        json.key(name).raw(text_of(*value));
      }
    }
  }
  json.key("stream").boolean(false).end_object();
  return body;
}

}  // namespace

RequestFile::RequestFile(std::filesystem::path path, std::string defaults)
    : path_(std::move(path)), defaults_(std::move(defaults)), stream_(path_, std::ios::binary) {
  if (std::filesystem::is_regular_file(path_)) {
    count_ = 0;
    for (read_ahead(); has_more(); read_ahead()) {
      ++*count_;
    }
    stream_.clear();
    stream_.seekg(0);
    number_ = 0;
  }
  read_ahead();
  const auto refuse = [this](std::string_view cause) { throw Error(std::format("{} {}", path_.string(), cause)); };
  if (!has_more()) {
    refuse("has no requests");
  }
  if (text_.find('\0') != std::string::npos || text_.starts_with("\xFF\xFE") || text_.starts_with("\xFE\xFF")) {
    refuse("is not text in UTF-8: if it is UTF-16 or compressed, save it as plain UTF-8");
  }
  if (text_.starts_with('[')) {
    refuse("is a JSON list: put one object on each line, as `jq -c '.[]'` does");
  }
  if (text_.find("\r{") != std::string::npos) {
    refuse("ends its lines with CR alone: save it with LF or CRLF");
  }
}

void RequestFile::read_ahead() {
  while (std::getline(stream_, text_)) {
    ++number_;
    text_.erase(0, text_.starts_with(kUtf8Signature) ? kUtf8Signature.size() : 0);
    if (text_.find_first_not_of(" \t\r") != std::string::npos) {
      return;
    }
  }
  if (!stream_.eof()) {
    throw Error("cannot read " + path_.string() + ": check that it is a file and that you may read it");
  }
  text_.clear();
}

RequestLine RequestFile::take() {
  RequestLine line{.number = number_};
  try {
    const auto json = parse_object(text_, "the line");
    const RequestFields fields(*json);
    if (const Json* id = fields.find("custom_id")) {
      line.custom_id = text_of(*id);
    }
    const bool is_batch_form = fields.find("body") != nullptr;
    line.endpoint = is_batch_form ? endpoint_of_batch_line(fields) : endpoint_of_bare_line(fields);
    line.body = whole_reply_body(*parse_object(defaults_), is_batch_form ? fields.object("body").json() : *json);
  } catch (const ApiError& error) {
    line.error = error.json();
  }
  read_ahead();
  return line;
}

}  // namespace moebius
