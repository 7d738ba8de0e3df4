#include "text/reasoning_parser.h"

namespace moebius {

using enum ReasoningPhase;

namespace {

constexpr ReasoningFormat kNoReasoning;

ReasoningPhase phase_among_messages(const ReasoningFormat& format, std::string_view prompt, bool continues) {
  const MessageHeader& header = *format.header;
  if (prompt.ends_with(std::string(format.open).append(header.reasoning_channel).append(header.end))) {
    return kInside;
  }
  return continues || prompt.ends_with(header.end) ? kAnswer : kUndecided;
}

MarkerScanner closing_markers(const ReasoningFormat& format) {
  return format.header ? MarkerScanner({format.close, format.header->start}, "") : MarkerScanner({format.close}, "\n");
}

}  // namespace

// Only the prompt's end counts: markers that earlier messages quote are their authors' text.
ReasoningPhase phase_after(const ReasoningFormat& format, std::string_view prompt, std::string_view continued) {
  if (format.header) {
    return phase_among_messages(format, prompt, !continued.empty());
  }
  const std::string_view trimmed = prompt.substr(0, prompt.find_last_not_of(kWhitespace) + 1);
  if (trimmed.ends_with(format.open)) {
    return kOpened;
  }
  if (trimmed.ends_with(format.close)) {
    return kClosed;
  }
  if (continued.empty()) {
    return kUndecided;
  }
  const std::size_t opened = continued.rfind(format.open);
  const bool inside = opened != std::string_view::npos && continued.find(format.close, opened) == std::string::npos;
  return inside ? kInside : kAnswer;
}

ReasoningParser::ReasoningParser(const ReasoningFormat* format, ReasoningPhase start, const ToolFormat* calls,
                                 bool keeps_markers)
    : format_(start == kAnswer ? &kNoReasoning : format),
      call_format_(calls),
      has_headers_(format_->header.has_value()),
      phase_(start),
      keeps_markers_(keeps_markers),
      opening_({format_->open}, kWhitespace),
      closing_(closing_markers(*format_)),
      has_reasoned_(start == kInside) {
  if (calls != nullptr && !has_headers_) {
    calls_.emplace(*calls);
  } else if (calls != nullptr && calls->in_header) {
    call_.emplace(*calls, false);
  }
}

// Models are trained to leave that line, and a prompt that closes the reasoning has it already.
void ReasoningParser::keep_answer_exact() {
  exact_ = true;
  gap_left_ = phase_ == kClosed ? 0 : 2;
}

void ReasoningParser::push(std::string_view text, std::string& reasoning, std::string& answer) {
  for (; !text.empty() && phase_ != kAnswer; text.remove_prefix(1)) {
    has_headers_ ? read_message(text.front(), reasoning, answer) : read(text.front(), reasoning, answer);
  }
  answer += text;
}

void ReasoningParser::finish(std::string& reasoning, std::string& answer, bool by_the_model) {
  if (has_headers_) {
    finish_messages(reasoning, answer, by_the_model);
    return;
  }
  answer += opening_.take();
  pass_on(closing_.take(), reasoning);
  if (calls_) {
    std::string& destination = by_the_model && calls_->found() ? answer : reasoning;
    destination += calls_->take();
  }
}

bool ReasoningParser::holds_calls() const {
  return calls_ &&
         (!closing_.remainders().empty() || calls_->held().find_first_not_of(kWhitespace) != std::string_view::npos);
}

std::string_view ReasoningParser::whole_calls() const {
  if (!calls_ || !calls_->found() || calls_->in_call() || !closing_.remainders().empty()) {
    return {};
  }
  const std::string_view held = calls_->held();
  return held.substr(0, held.find_last_not_of(kWhitespace) + 1).substr(held.find_first_not_of(kWhitespace));
}

void ReasoningParser::read(char byte, std::string& reasoning, std::string& answer) {
  if (phase_ == kUndecided) {
    std::string other;
    if (!opening_.push(byte, other).empty()) {
      drop(opening_.take(), reasoning);
      phase_ = kOpened;
    } else if (!other.empty()) {
      answer += other + opening_.take();
      phase_ = kAnswer;
    }
  } else if (byte == '\n' && phase_ == kOpened) {
    drop("\n", reasoning);
  } else if (byte == '\n' && phase_ == kClosed && gap_left_ > 0) {
    --gap_left_;
    drop("\n", reasoning);
  } else if (phase_ == kClosed) {
    answer += byte;
    phase_ = kAnswer;
  } else {
    read_inside(byte, reasoning);
  }
}

void ReasoningParser::read_inside(char byte, std::string& reasoning) {
  std::string text;
  phase_ = closing_.push(byte, text).empty() ? kInside : kClosed;
  pass_on(text, reasoning);
  if (phase_ == kClosed) {
    reasoning += calls_ ? calls_->take() : "";
    drop(closing_.take(), reasoning);
  }
}

void ReasoningParser::pass_on(std::string_view text, std::string& reasoning) {
  if (calls_) {
    calls_->push(text, reasoning);
  } else {
    reasoning += text;
  }
}

void ReasoningParser::drop(std::string_view text, std::string& reasoning) const {
  if (keeps_markers_) {
    reasoning += text;
  }
}

}  // namespace moebius
