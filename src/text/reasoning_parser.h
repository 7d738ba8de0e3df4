// Splits a reply into its reasoning and its answer. However the reply is cut into pieces, the results join to the same.
// The newlines around the markers belong to neither: templates add their own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/marker_scanner.h"
#include "text/reply_syntax.h"
#include "text/trailing_calls.h"

namespace moebius {

enum class ReasoningPhase : std::uint8_t {
  kUndecided,  // the reply may yet open with <think>
  kOpened,     // only newlines have followed it
  kInside,
  kClosed,  // only newlines have followed </think>
  kAnswer,
};

// The phase that a reply to this rendered prompt begins in. `continued` is the text of a last message that the reply
// is to continue, or empty.
ReasoningPhase phase_after(std::string_view prompt, std::string_view continued);

class ReasoningParser {
 public:
  // With `keeps_markers`, they and their newlines are part of the reasoning. `calls` may be null.
  explicit ReasoningParser(ReasoningPhase start, const ToolFormat* calls = nullptr, bool keeps_markers = false);

  // Call it first, for an answer whose own newlines matter. Only a blank line after the reasoning is then dropped.
  void limit_gap();
  // How many more newlines would be dropped after </think>.
  [[nodiscard]] std::size_t gap_left() const { return gap_left_; }

  // Both append to `reasoning` and `answer`. If the model itself ends a reply with calls and with its reasoning still
  // open, those calls are the answer.
  void push(std::string_view text, std::string& reasoning, std::string& answer);
  void finish(std::string& reasoning, std::string& answer, bool by_the_model);

  [[nodiscard]] ReasoningPhase phase() const { return phase_; }
  [[nodiscard]] bool is_reasoning() const {
    return phase_ == ReasoningPhase::kOpened || phase_ == ReasoningPhase::kInside;
  }
  [[nodiscard]] const MarkerScanner& closing() const { return closing_; }
  // Whether the last text may yet prove to be calls.
  [[nodiscard]] bool holds_calls() const;
  // The whole calls that would be the answer if the reply ended here, if any.
  [[nodiscard]] std::string_view whole_calls() const;

 private:
  void read(char byte, std::string& reasoning, std::string& answer);
  void read_inside(char byte, std::string& reasoning);
  void pass_on(std::string_view text, std::string& reasoning);
  void drop(std::string_view text, std::string& reasoning) const;

  ReasoningPhase phase_;
  bool keeps_markers_;
  std::size_t gap_left_ = SIZE_MAX;
  MarkerScanner opening_;
  MarkerScanner closing_;
  std::optional<TrailingCalls> calls_;
};

}  // namespace moebius
