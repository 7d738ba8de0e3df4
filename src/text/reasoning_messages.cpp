// ReasoningParser's reading of the replies that are made of messages with headers.
#include <algorithm>
#include <array>
#include <utility>

#include "text/reasoning_parser.h"

namespace moebius {
namespace {

std::string_view word_after(std::string_view header, std::string_view marker) {
  const std::size_t at = header.find(marker);
  const std::string_view rest = at == std::string_view::npos ? "" : trim(header.substr(at + marker.size()));
  return rest.substr(0, rest.find_first_of(" \t\r<"));
}

bool may_be_header(const ReasoningFormat& format, std::string_view text) {
  const MessageHeader& header = *format.header;
  if (text.size() > kMaxHeaderBytes) {
    return false;
  }
  text.remove_prefix(text.starts_with(format.close) ? format.close.size() : 0);
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  const auto begins = [text](std::string_view part) { return text.starts_with(part) || part.starts_with(text); };
  return text.find('\n') == std::string_view::npos &&
         std::ranges::any_of(std::array{header.start, format.open, trim(header.recipient), header.type, header.end},
                             begins);
}

}  // namespace

void ReasoningParser::read_message(char byte, std::string& reasoning, std::string& answer) {
  if (in_header()) {
    header_ += byte;
    if (!may_be_header(*format_, header_)) {
      refuse_header(reasoning, answer);
    } else if (header_.ends_with(format_->header->end)) {
      begin_message(reasoning, answer);
    }
  } else if (call_ && call_->in_call()) {  // its strings may quote any marker
    add_to_message({&byte, 1}, reasoning, answer);
  } else {
    std::string text;
    const bool closes = !closing_.push(byte, text).empty();
    add_to_message(text, reasoning, answer);
    if (closes) {
      header_ = closing_.take();
      interrupted_ = std::exchange(phase_, ReasoningPhase::kClosed);
    }
  }
}

// A message for anything but the request's tools, such as the browser that gpt-oss was trained with, reaches nobody.
// It counts as reasoning.
void ReasoningParser::begin_message(std::string& reasoning, std::string& answer) {
  const MessageHeader& parts = *format_->header;
  const std::string header = std::exchange(header_, {});
  const std::string_view channel = word_after(header, format_->open);
  const std::string_view recipient = word_after(header, trim(parts.recipient));
  const bool is_call = call_ && recipient.starts_with(parts.functions) && recipient.size() > parts.functions.size();
  const bool is_reasoning = !is_call && !channel.starts_with(parts.answer_channel) &&
                            (!recipient.empty() || channel.starts_with(parts.reasoning_channel));
  phase_ = is_reasoning ? ReasoningPhase::kInside : exact_ ? ReasoningPhase::kAnswer : ReasoningPhase::kMessage;
  if (is_call) {
    const std::string_view name = recipient.substr(parts.functions.size());
    add_to_message(std::string(call_format_->open).append(name).append(call_format_->call.middle), reasoning, answer);
  } else if (keeps_markers_) {
    reasoning += header;
  } else if (std::exchange(is_reasoning ? has_reasoned_ : has_answered_, true)) {
    add_to_message("\n", reasoning, answer);
  }
}

// What is no header is text, and the message that it seemed to end goes on.
void ReasoningParser::refuse_header(std::string& reasoning, std::string& answer) {
  const std::string text = std::exchange(header_, {});
  phase_ = interrupted_;
  add_to_message(text.substr(0, 1), reasoning, answer);
  push(std::string_view(text).substr(1), reasoning, answer);
}

void ReasoningParser::add_to_message(std::string_view text, std::string& reasoning, std::string& answer) {
  (is_reasoning() ? reasoning : answer) += text;
  if (call_ && !is_reasoning()) {
    std::string other;
    std::vector<ToolCallPart> parts;
    call_->push(text, other, parts);
  }
}

// A header that is cut short is dropped. One that the model never ended may have the answer in it.
void ReasoningParser::finish_messages(std::string& reasoning, std::string& answer, bool by_the_model) {
  const bool has_marker = header_.find('<') != std::string::npos;
  if (!has_marker || (by_the_model && header_.find(format_->open) != std::string::npos)) {
    phase_ = in_header() ? interrupted_ : phase_;
    add_to_message(std::exchange(header_, {}) + closing_.take(), reasoning, answer);
  }
  drop(std::exchange(header_, {}), reasoning);
}

}  // namespace moebius
