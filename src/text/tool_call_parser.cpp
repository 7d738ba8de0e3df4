#include "text/tool_call_parser.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace moebius {
namespace {

bool parts_members(char byte) {
  return is_whitespace(byte) || byte == ':' || byte == ',' || byte == '}' || byte == ']';
}

std::optional<std::string> string_in(const std::string& json) {
  if (!json.starts_with('"')) {
    return std::nullopt;
  }
  const auto value = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

}  // namespace

void append_part(std::vector<ToolCallPart>& parts, ToolCallPart part) {
  if (!parts.empty() && parts.back().index == part.index) {
    parts.back().arguments += part.arguments;
  } else {
    parts.push_back(std::move(part));
  }
}

ToolCallParser::ToolCallParser(const ToolFormat& format, bool only_one, std::shared_ptr<const ToolTypes> types)
    : format_(&format),
      only_one_(only_one),
      types_(std::move(types)),
      markers_({format.open, format.other_open, format.close}, kWhitespace) {}

void ToolCallParser::push(std::string_view piece, std::string& text, std::vector<ToolCallPart>& calls) {
  for (const char byte : piece) {
    read(byte, {text, calls});
  }
}

void ToolCallParser::finish(std::string& text, std::vector<ToolCallPart>& calls) {
  if (place_ == Place::kValue) {
    std::string json;
    const std::optional<std::string> rest = value_->finish(json);
    take_value(json, rest, {text, calls});
  }
  if (format_->body != CallBody::kJsonCall) {
    leave_tags(text);
  } else if (place_ == Place::kBlock) {
    end_block(text);
  }
  text += std::exchange(unproven_, {}) + markers_.take();
}

bool ToolCallParser::in_call() const {
  return place_ >= Place::kCall && call_.named && !call_.whole && (place_ != Place::kValue || !value_->ends_call());
}

void ToolCallParser::read(char byte, const Results& results) {
  switch (place_) {
    case Place::kText:
      return read_text(byte, results.text);
    case Place::kBlock:
      return format_->body == CallBody::kJsonCall ? read_block(byte, results) : read_tag(byte, results);
    case Place::kCall:
      return read_call(byte, results);
    case Place::kName:
      return read_name(byte, results);
    case Place::kAfterName:
    case Place::kBody:
    case Place::kAfterKey:
      return read_tag(byte, results);
    case Place::kArguments:
      return read_arguments(byte, results);
    case Place::kKey:
      return read_key(byte, results);
    case Place::kValue:
      return read_value(byte, results);
    case Place::kDone:
      return;
  }
}

void ToolCallParser::read_text(char byte, std::string& text) {
  skip_whitespace_ = skip_whitespace_ && is_whitespace(byte);
  column_ = skip_whitespace_ || byte == '\n' ? 0 : column_ + 1;
  const std::string_view marker = skip_whitespace_ ? "" : markers_.push(byte, text);
  if (marker.empty()) {
    return;
  }
  std::string held = markers_.take();
  const bool ends_calls = std::exchange(block_called_, false);
  block_bare_ = format_->is_bare(marker);
  if (marker != format_->close && (!block_bare_ || column_ == marker.size())) {
    unproven_ = std::move(held);
    place_ = Place::kBlock;
    if (block_bare_) {
      begin_name();
    }
  } else if (marker == format_->close && ends_calls) {
    skip_whitespace_ = true;
    column_ = 0;
  } else {
    text += held;
  }
}

// Any such format may have a list or a bare object here: models mix them up.
void ToolCallParser::read_block(char byte, const Results& results) {
  if (byte == '{') {
    unproven_ += byte;
    call_ = {};
    place_ = Place::kCall;
  } else if (is_whitespace(byte) || byte == '[' || byte == ',' || (byte == '}' && block_called_)) {
    unproven_ += byte;
  } else {
    end_block(results.text);
    if (byte != ']' || !block_called_) {
      read(byte, results);
    }
  }
}

void ToolCallParser::read_call(char byte, const Results& results) {
  // Outside a string this is never JSON: the model has left a bracket unclosed and gone on to a marker.
  if (byte == '<' && !call_.in_string) {
    end_call(results);
    read(byte, results);
    return;
  }
  if (!call_.named) {
    unproven_ += byte;
  }
  if (call_.in_string || call_.depth > 1 || !parts_members(byte)) {
    call_.follow_json(byte);
    add_to_member(byte, results);
  } else if (byte == ':') {
    call_.in_value = true;
  } else if (byte == ',') {
    end_member(results);
  } else if (!is_whitespace(byte)) {
    end_call(results);
  }
}

void ToolCallParser::Call::follow_json(char byte) {
  if (in_string) {
    in_string = escaped || byte != '"';
    escaped = !escaped && byte == '\\';
  } else {
    in_string = byte == '"';
    depth += static_cast<int>(byte == '{' || byte == '[') - static_cast<int>(byte == '}' || byte == ']');
  }
}

bool ToolCallParser::at_arguments() const {
  return !call_.has_arguments && (call_.key == R"("arguments")" || call_.key == R"("parameters")");
}

void ToolCallParser::add_to_member(char byte, const Results& results) {
  call_.streaming = call_.streaming || (call_.in_value && call_.value.empty() && byte == '{' && at_arguments());
  if (call_.streaming) {
    add_arguments({&byte, 1}, results);
    call_.streaming = call_.depth > 1;  // whatever follows the object is no part of it
  } else {
    (call_.in_value ? call_.value : call_.key) += byte;
  }
}

void ToolCallParser::add_arguments(std::string_view json, const Results& results) {
  call_.has_arguments = true;
  if (call_.named) {
    append_part(results.calls, {.index = calls_ - 1, .arguments = std::string(json)});
  } else {
    call_.early_arguments += json;
  }
}

void ToolCallParser::end_member(const Results& results) {
  const std::string string = string_in(call_.value).value_or("");
  if (at_arguments() && !string.empty()) {
    add_arguments(string, results);
  } else if (call_.key == R"("name")" && !call_.named && !string.empty()) {
    call_.named = block_called_ = true;
    unproven_.clear();
    append_part(results.calls, {.index = calls_++, .name = string, .arguments = std::move(call_.early_arguments)});
  }
  call_.key.clear();
  call_.value.clear();
  call_.in_value = call_.streaming = false;
}

void ToolCallParser::end_call(const Results& results) {
  end_member(results);
  if (!call_.named) {
    results.text += std::exchange(unproven_, {});
    place_ = Place::kText;
    return;
  }
  if (!call_.has_arguments) {
    add_arguments("{}", results);
  }
  place_ = only_one_ ? Place::kDone : Place::kBlock;
}

void ToolCallParser::end_block(std::string& text) {
  if (!block_called_) {
    text += unproven_;
  }
  column_ = block_called_ || unproven_.ends_with('\n') ? 0 : 1;
  unproven_.clear();
  skip_whitespace_ = block_called_;
  place_ = Place::kText;
}

}  // namespace moebius
