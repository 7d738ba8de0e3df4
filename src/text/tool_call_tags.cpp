// ToolCallParser's reading of the calls whose names stand between tags.
#include <algorithm>
#include <utility>

#include "text/tool_call_parser.h"

namespace moebius {
namespace {

enum class TagMatch : std::uint8_t { kNone, kBegun, kWhole };

// `read` has no whitespace, and is not empty.
TagMatch match_tag(std::string_view tag, std::string_view read) {
  for (const char byte : tag) {
    if (is_whitespace(byte)) {
      continue;
    }
    if (read.empty()) {
      return TagMatch::kBegun;
    }
    if (read.front() != byte) {
      return TagMatch::kNone;
    }
    read.remove_prefix(1);
  }
  return read.empty() ? TagMatch::kWhole : TagMatch::kNone;
}

// Of "functions.NAME:7", or of as much of that form as the model has kept to.
std::string_view name_in_id(std::string_view id, std::string_view prefix) {
  id.remove_prefix(id.starts_with(prefix) ? prefix.size() : 0);
  const std::size_t colon = id.find_last_not_of("0123456789");
  return colon != std::string_view::npos && id[colon] == ':' ? id.substr(0, colon) : id;
}

}  // namespace

ToolCallParser::Expected ToolCallParser::expected_tags() const {
  const ToolFormat& format = *format_;
  if (place_ == Place::kBlock) {
    return {{{Tag::kCallOpen, format.call.open}}};
  }
  if (place_ == Place::kAfterKey) {
    return {{{Tag::kKeyEnd, format.parameter.middle}, {Tag::kJsonKeyEnd, format.json_middle}}};
  }
  if (place_ == Place::kAfterName && !trim(format.call.middle).empty()) {
    return {{{Tag::kNameEnd, format.call.middle}}};
  }
  if (place_ == Place::kAfterName) {
    return {{{Tag::kKeyOpen, format.parameter.open}, {Tag::kBeyondCall, format.close}}};
  }
  return {{{Tag::kKeyOpen, format.parameter.open},
           {Tag::kCallClose, format.call.close},
           {Tag::kBeyondCall, format.close},
           {Tag::kBeyondCall, format.call.open},
           {Tag::kBeyondCall, format.open}}};
}

void ToolCallParser::read_tag(char byte, const Results& results) {
  if (is_whitespace(byte)) {
    unproven_ += byte;
    return;
  }
  if (tag_.empty() && place_ == Place::kBlock && format_->call.open.empty() && byte != '<') {
    begin_name();
    read(byte, results);
    return;
  }
  tag_start_ = tag_.empty() ? unproven_.size() : tag_start_;
  unproven_ += byte;
  tag_ += byte;
  bool begun = false;
  for (const auto& [tag, spelling] : expected_tags()) {
    const TagMatch match = match_tag(spelling, tag_);
    if (match == TagMatch::kWhole) {
      tag_.clear();
      take_tag(tag, results);
      return;
    }
    begun = begun || match == TagMatch::kBegun;
  }
  if (!begun) {
    tag_.clear();
    refuse_tag(results);
  }
}

void ToolCallParser::take_tag(Tag tag, const Results& results) {
  if (place_ == Place::kAfterName) {
    report_name(results);
  }
  if (tag == Tag::kCallOpen) {
    begin_name();
  } else if (tag == Tag::kKeyOpen) {
    call_.key.clear();
    place_ = Place::kKey;
  } else if (tag == Tag::kNameEnd) {
    unproven_.clear();
    place_ = format_->body == CallBody::kJsonArguments ? Place::kArguments : Place::kBody;
  } else if (tag == Tag::kKeyEnd || tag == Tag::kJsonKeyEnd) {
    begin_value(tag, results);
  } else {
    const std::string again = tag == Tag::kBeyondCall ? unproven_.substr(tag_start_) : "";
    unproven_.clear();
    if (!call_.has_arguments || format_->body == CallBody::kParameters) {
      add_arguments(call_.has_arguments ? "}" : "{}", results);
    }
    place_ = only_one_ ? Place::kDone : Place::kBlock;
    push(again, results.text, results.calls);
  }
}

// What is no tag is text. A call that has been reported goes on after it.
void ToolCallParser::refuse_tag(const Results& results) {
  const std::size_t kept = tag_start_ + (place_ == Place::kBody ? 1 : 0);
  const std::string again = unproven_.substr(kept);
  unproven_.resize(kept);
  if (place_ == Place::kBody || place_ == Place::kAfterKey) {
    results.text += std::exchange(unproven_, {});
    place_ = Place::kBody;
  } else {
    leave_tags(results.text);
  }
  push(again, results.text, results.calls);
}

void ToolCallParser::leave_tags(std::string& text) {
  block_called_ = block_called_ && trim(unproven_).empty();
  end_block(text);
}

void ToolCallParser::begin_name() {
  call_ = {};
  place_ = Place::kName;
}

std::string_view ToolCallParser::tagged_name() const {
  return format_->id_prefix.empty() ? trim(call_.name) : name_in_id(trim(call_.name), format_->id_prefix);
}

void ToolCallParser::read_name(char byte, const Results& results) {
  if (call_.name.empty() && is_whitespace(byte) && !block_bare_) {
    unproven_ += byte;
  } else if (!format_->call.ends_word(byte)) {
    unproven_ += byte;
    call_.name += byte;
  } else {
    place_ = Place::kAfterName;
    const bool is_prose =
        block_bare_ && types_ != nullptr && (!format_->call.middle.starts_with(byte) || !types_->contains(call_.name));
    if (tagged_name().empty() || is_prose) {
      leave_tags(results.text);
    }
    read(byte, results);
  }
}

void ToolCallParser::report_name(const Results& results) {
  const std::string_view name = tagged_name();
  const std::string_view written = trim(call_.name);
  const bool is_id = !format_->id_prefix.empty() && !written.ends_with(name);
  call_.named = block_called_ = true;
  append_part(results.calls, {.index = calls_++, .name = std::string(name), .id = std::string(is_id ? written : "")});
  if (types_ != nullptr) {
    const auto found = types_->find(name);
    call_.types = found == types_->end() ? nullptr : &found->second;
  }
  unproven_.erase(0, std::exchange(tag_start_, 0));
}

void ToolCallParser::read_arguments(char byte, const Results& results) {
  if (!call_.has_arguments && is_whitespace(byte)) {
    return;
  }
  if (call_.has_arguments ? byte == '<' && !call_.in_string : byte != '{') {
    place_ = Place::kBody;
    read(byte, results);
    return;
  }
  call_.follow_json(byte);
  add_arguments({&byte, 1}, results);
  if (call_.depth == 1) {
    call_.whole = true;
    place_ = Place::kBody;
  }
}

void ToolCallParser::read_key(char byte, const Results& results) {
  if (format_->parameter.ends_word(byte)) {
    place_ = Place::kAfterKey;
    read(byte, results);
  } else {
    unproven_ += byte;
    call_.key += byte;
  }
}

void ToolCallParser::begin_value(Tag tag, const Results& results) {
  const std::string_view key = trim(call_.key);
  ValueTypes types = kAnyType;
  if (!format_->json_middle.empty()) {
    types = tag == Tag::kJsonKeyEnd ? kAnyType & ~kStringType : kStringType;
  } else if (call_.types != nullptr) {
    const auto found = call_.types->named.find(key);
    types = found == call_.types->named.end() ? call_.types->others : found->second;
  }
  std::string json = call_.has_arguments ? ", \"" : "{\"";
  append_in_json_string(json, key);
  add_arguments(json + "\": ", results);
  unproven_.clear();
  std::size_t least_length = 0;
  if (call_.types != nullptr && tag == Tag::kKeyEnd) {
    const auto found = call_.types->least_lengths.find(key);
    least_length = found == call_.types->least_lengths.end() ? 0 : found->second;
  }
  call_.given.emplace(key);
  value_.emplace(*format_, call_.types, types, least_length);
  place_ = Place::kValue;
}

void ToolCallParser::read_value(char byte, const Results& results) {
  std::string json;
  const std::optional<std::string> rest = value_->push(byte, call_.given, json);
  take_value(json, rest, results);
}

void ToolCallParser::take_value(std::string_view json, const std::optional<std::string>& rest, const Results& results) {
  if (!json.empty()) {
    add_arguments(json, results);
  }
  if (rest) {
    place_ = Place::kBody;
    push(*rest, results.text, results.calls);
  }
}

}  // namespace moebius
