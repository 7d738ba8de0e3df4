#include "text/reasoning_parser.h"

#include "text/reply_syntax.h"

namespace moebius {

using enum ReasoningPhase;

// Only the prompt's end counts: markers that earlier messages quote are their authors' text.
ReasoningPhase phase_after(std::string_view prompt, std::string_view continued) {
  const std::string_view trimmed = prompt.substr(0, prompt.find_last_not_of(kWhitespace) + 1);
  if (trimmed.ends_with(kReasoningOpen)) {
    return kOpened;
  }
  if (trimmed.ends_with(kReasoningClose)) {
    return kClosed;
  }
  if (continued.empty()) {
    return kUndecided;
  }
  const std::size_t opened = continued.rfind(kReasoningOpen);
  const bool inside = opened != std::string_view::npos && continued.find(kReasoningClose, opened) == std::string::npos;
  return inside ? kInside : kAnswer;
}

ReasoningParser::ReasoningParser(ReasoningPhase start, const ToolFormat* calls, bool keeps_markers)
    : phase_(start),
      keeps_markers_(keeps_markers),
      opening_({kReasoningOpen}, kWhitespace),
      closing_({kReasoningClose}, "\n") {
  if (calls != nullptr) {
    calls_.emplace(*calls);
  }
}

// Models are trained to leave that line, and a prompt that closes the reasoning has it already.
void ReasoningParser::limit_gap() { gap_left_ = phase_ == kClosed ? 0 : 2; }

void ReasoningParser::push(std::string_view text, std::string& reasoning, std::string& answer) {
  for (; !text.empty() && phase_ != kAnswer; text.remove_prefix(1)) {
    read(text.front(), reasoning, answer);
  }
  answer += text;
}

void ReasoningParser::finish(std::string& reasoning, std::string& answer, bool by_the_model) {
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
