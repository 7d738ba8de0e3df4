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

std::string without_whitespace(std::string text) {
  std::erase_if(text, is_whitespace);
  return text;
}

}  // namespace

bool reads_as_string(std::string_view text, ValueTypes types) { return !as_typed_json(trim(text), types); }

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

ParameterValue::ParameterValue(const ToolFormat& format, const ParameterTypes* tool, ValueTypes types,
                               std::size_t least_length)
    : format_(&format),
      tool_(tool),
      types_(types),
      least_length_(least_length),
      enforced_(tool != nullptr && tool->enforced),
      close_(trim(format.parameter.close)),
      line_break_(format.padding.empty() ? format.parameter_gap() : format.padding) {
  const auto ending = [&](std::string_view next) {
    const std::string tags = next.empty() ? "" : std::string(format.parameter.close).append(trim(next));
    return enforced_ ? tags : without_whitespace(tags);
  };
  endings_ = {ending(format.parameter.open), ending(format.call.close), ending(format.close)};
  if (!enforced_) {
    const std::string call = without_whitespace(std::string(format.call.close));
    const std::string block = without_whitespace(std::string(format.close));
    call_endings_ = {call, block, call + block};
  }
}

// A byte is read again once for each "<" before it in the markup, which has only a few.
std::optional<std::string> ParameterValue::push(char byte, const Keys& given, std::string& json) {
  if (!std::exchange(begun_, true) && format_->padding.starts_with(byte)) {
    return std::nullopt;
  }
  std::string input(1, byte);
  for (std::size_t at = 0; at < input.size();) {
    const char next = input[at++];
    if (markup_.empty() && next != '<') {
      read_plain(next, json);
      continue;
    }
    const Markup markup = read_markup(next, given);
    if (markup == Markup::kEnd) {
      return end(json).append(input, at);
    }
    if (markup == Markup::kText) {
      input.replace(0, std::exchange(at, 0), markup_, 1);
      markup_.clear();
      tags_.clear();
      read_plain('<', json);
    }
  }
  return std::nullopt;
}

std::optional<std::string> ParameterValue::finish(std::string& json) {
  if (markup_.starts_with(close_) || ends_call()) {
    return end(json);
  }
  add(break_held_ ? line_break_ : "", json);
  add(markup_, json);
  begin_string(json);
  return std::nullopt;
}

bool ParameterValue::ends_call() const { return !tags_.empty() && std::ranges::count(call_endings_, tags_) > 0; }

ParameterValue::Markup ParameterValue::read_markup(char byte, const Keys& given) {
  markup_ += byte;
  if (enforced_ || !is_whitespace(byte)) {
    tags_ += byte;
  }
  const auto is_begun = [&](const std::string& tags) { return tags.starts_with(tags_); };
  if (may_close() && std::ranges::any_of(endings_, is_begun)) {
    return std::ranges::count(endings_, tags_) > 0 ? Markup::kEnd : Markup::kUndecided;
  }
  return std::ranges::any_of(call_endings_, is_begun) ? Markup::kUndecided : read_opening(byte, given);
}

ParameterValue::Markup ParameterValue::read_opening(char byte, const Keys& given) const {
  const CallElement& tags = format_->parameter;
  const bool starts_line = break_held_ || line_break_.empty() || length_ == 0;
  if (enforced_ || tool_ == nullptr || !starts_line ||
      !tags.open.starts_with(std::string_view(markup_).substr(0, tags.open.size()))) {
    return Markup::kText;
  }
  if (markup_.size() <= tags.open.size() || !tags.ends_word(byte)) {
    return Markup::kUndecided;
  }
  const std::string_view key =
      std::string_view(markup_).substr(tags.open.size(), markup_.size() - tags.open.size() - 1);
  return tags.middle.starts_with(byte) && tool_->named.contains(key) && !given.contains(key) ? Markup::kEnd
                                                                                             : Markup::kText;
}

bool ParameterValue::may_close() const {
  // JSON's strings have no line breaks, so only a format without them can have an enforced ending there.
  const bool in_json = enforced_ && line_break_.empty() && quoted_ && !is_string_ && (types_ & kStringType) == 0;
  return !in_json && length_ >= least_length_ && close_.starts_with(std::string_view(markup_).substr(0, close_.size()));
}

void ParameterValue::read_plain(char byte, std::string& json) {
  length_ += (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U ? 0 : 1;
  quoted_ = quoted_ != (byte == '"' && !escaped_);
  escaped_ = !escaped_ && byte == '\\';
  if (std::exchange(break_held_, line_break_.starts_with(byte))) {
    add(line_break_, json);
  }
  if (!break_held_) {
    add({&byte, 1}, json);
  }
}

std::string ParameterValue::end(std::string& json) {
  const bool closed = markup_.starts_with(close_);
  if (break_held_ && closed && format_->padding.empty()) {
    add(line_break_, json);
  }
  if (const std::optional<std::string> typed = as_typed_json(trim(held_), types_)) {
    json += *typed;
  } else {
    begin_string(json);
    json += '"';
  }
  return markup_.substr(closed ? close_.size() : 0);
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
