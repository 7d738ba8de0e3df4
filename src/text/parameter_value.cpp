#include "text/parameter_value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <format>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace moebius {
namespace {

struct ValueWord {
  std::string_view written;
  std::string_view json;
  ValueTypes type;
};

// Some templates print values as Python does, and so their models do too.
constexpr auto kValueWords = std::to_array<ValueWord>({{"true", "true", kBooleanType},
                                                       {"True", "true", kBooleanType},
                                                       {"false", "false", kBooleanType},
                                                       {"False", "false", kBooleanType},
                                                       {"null", "null", kNullType},
                                                       {"None", "null", kNullType}});
constexpr std::size_t kLongestValueWord = 5;

ValueTypes types_begun_by(char byte) {
  for (const ValueWord& word : kValueWords) {
    if (word.written.starts_with(byte)) {
      return word.type;
    }
  }
  if (byte == '-' || (byte >= '0' && byte <= '9')) {
    return kNumberType;
  }
  return byte == '[' ? kArrayType : (byte == '{' ? kObjectType : 0);
}

bool is_whole_number(std::string_view number) {
  double value = 0.0;
  std::from_chars(number.data(), number.data() + number.size(), value);
  return value == std::trunc(value);
}

// Appends the string that `text` begins with, in either kind of quotes, and returns what follows it.
std::string_view respell_string(std::string_view text, std::string& json) {
  json += '"';
  std::size_t at = 1;
  for (; at < text.size() && text[at] != text.front(); ++at) {
    if (text[at] == '\\') {
      const std::string_view escape = text.substr(at++, 2);
      json += escape == "\\'" ? "'" : (escape == "\\x" ? "\\u00" : escape);
    } else {
      append_in_json_string(json, text.substr(at, 1));
    }
  }
  if (at >= text.size()) {
    return {};
  }
  json += '"';
  return text.substr(at + 1);
}

// Changes Python's words and strings to JSON's. Valid JSON stays as it is, so a number loses no digits.
std::string respell_as_json(std::string_view text) {
  std::string json;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kValueWords, [&](const auto& each) { return text.starts_with(each.written); });
    if (word != kValueWords.end()) {
      json += word->json;
      text.remove_prefix(word->written.size());
    } else if (text.front() == '"' || text.front() == '\'') {
      text = respell_string(text, json);
    } else {
      json += text.front();
      text.remove_prefix(1);
    }
  }
  return json;
}

std::optional<std::string> as_typed_json(std::string_view text, ValueTypes types) {
  const ValueTypes type = text.empty() ? 0 : types & types_begun_by(text.front());
  std::string json = respell_as_json(text);
  // The library takes a NUL for the end of its input.
  if (type == 0 || json.find('\0') != std::string::npos || !nlohmann::json::accept(json)) {
    return std::nullopt;
  }
  return type != kIntegerType || is_whole_number(json) ? std::optional(std::move(json)) : std::nullopt;
}

}  // namespace

void append_in_json_string(std::string& json, std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t";
  constexpr std::string_view kEscapes = "\"\\nrt";
  for (const char byte : text) {
    if (const std::size_t at = kEscaped.find(byte); at != std::string_view::npos) {
      json.append(1, '\\').append(1, kEscapes[at]);
    } else if (static_cast<unsigned char>(byte) < ' ') {
      json += std::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      json += byte;
    }
  }
}

ParameterValue::ParameterValue(const ToolFormat& format, ValueTypes types)
    : padding_(format.padding), types_(types), closing_({trim(format.parameter.close)}, format.padding) {}

bool ParameterValue::push(char byte, std::string& json) {
  if (!std::exchange(begun_, true) && padding_.starts_with(byte)) {
    return false;
  }
  std::string text;
  const std::string_view marker = closing_.push(byte, text);
  add(text, json);
  if (marker.empty()) {
    return false;
  }
  std::string padding = closing_.take();
  padding.resize(padding.size() - marker.size());
  add(std::string_view(padding).substr(padding.empty() ? 0 : 1), json);
  if (const std::optional<std::string> typed = as_typed_json(trim(held_), types_)) {
    json += *typed;
  } else {
    begin_string(json);
    json += '"';
  }
  return true;
}

void ParameterValue::finish(std::string& json) {
  add(closing_.take(), json);
  begin_string(json);
}

void ParameterValue::add(std::string_view text, std::string& json) {
  for (; !text.empty() && !is_string_; text.remove_prefix(1)) {
    held_ += text.front();
    if (proves_string(text.front())) {
      begin_string(json);
    }
  }
  append_in_json_string(json, text);
}

// `byte` is the last that is held.
bool ParameterValue::proves_string(char byte) {
  if (is_whitespace(byte)) {
    return false;
  }
  first_ = std::min(first_, held_.size() - 1);
  const ValueTypes type = types_ & types_begun_by(held_[first_]);
  return type == 0 || ((type == kBooleanType || type == kNullType) && held_.size() - first_ > kLongestValueWord);
}

void ParameterValue::begin_string(std::string& json) {
  if (!std::exchange(is_string_, true)) {
    append_in_json_string(json += '"', std::exchange(held_, {}));
  }
}

}  // namespace moebius
