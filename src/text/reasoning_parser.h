// Splits a reply into its reasoning and its answer. However the reply is cut into pieces, the results join to the same.
// The newlines around the markers belong to neither: templates add their own.
//
// In a format with headers, the messages of each kind are joined with newlines. A call is part of the answer, spelled
// as its ToolFormat has it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/marker_scanner.h"
#include "text/reasoning_format.h"
#include "text/trailing_calls.h"

namespace moebius {

enum class ReasoningPhase : std::uint8_t {
  kUndecided,  // the reply may yet open its reasoning, or is in its first header
  kOpened,     // only newlines have followed it
  kInside,
  kClosed,   // only newlines have followed the reasoning, or the reply is in a later header
  kAnswer,   // to the reply's end
  kMessage,  // a part of the answer, which another message may follow
};

// The phase that a reply to this rendered prompt begins in. `continued` is the text of a last message that the reply
// is to continue, or empty.
ReasoningPhase phase_after(const ReasoningFormat& format, std::string_view prompt, std::string_view continued);

class ReasoningParser {
 public:
  // With `keeps_markers`, they and their newlines are part of the reasoning. `calls` may be null, and so may `format`
  // if the reply begins in kAnswer.
  ReasoningParser(const ReasoningFormat* format, ReasoningPhase start, const ToolFormat* calls = nullptr,
                  bool keeps_markers = false);

  // Call it first, for an answer that a grammar spells. Only a blank line after the reasoning is then dropped, and no
  // marker ends the answer.
  void keep_answer_exact();
  // How many more newlines would be dropped after the reasoning.
  [[nodiscard]] std::size_t gap_left() const { return gap_left_; }

  // Both append to `reasoning` and `answer`. If the model itself ends a reply with calls and with its reasoning still
  // open, those calls are the answer.
  void push(std::string_view text, std::string& reasoning, std::string& answer);
  void finish(std::string& reasoning, std::string& answer, bool by_the_model);

  [[nodiscard]] ReasoningPhase phase() const { return phase_; }
  [[nodiscard]] bool is_reasoning() const {
    return phase_ == ReasoningPhase::kOpened || phase_ == ReasoningPhase::kInside;
  }
  [[nodiscard]] bool in_header() const {
    return has_headers_ && (phase_ == ReasoningPhase::kUndecided || phase_ == ReasoningPhase::kClosed);
  }
  // As much of it as has come, from the marker that ended the message before.
  [[nodiscard]] std::string_view header() const { return header_; }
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

  // In reasoning_messages.cpp.
  void read_message(char byte, std::string& reasoning, std::string& answer);
  void begin_message(std::string& reasoning, std::string& answer);
  void refuse_header(std::string& reasoning, std::string& answer);
  void add_to_message(std::string_view text, std::string& reasoning, std::string& answer);
  void finish_messages(std::string& reasoning, std::string& answer, bool by_the_model);

  const ReasoningFormat* format_;
  const ToolFormat* call_format_;
  bool has_headers_;
  ReasoningPhase phase_;
  bool keeps_markers_;
  bool exact_ = false;
  std::size_t gap_left_ = SIZE_MAX;
  MarkerScanner opening_;
  MarkerScanner closing_;
  std::optional<TrailingCalls> calls_;

  std::string header_;
  ReasoningPhase interrupted_ = ReasoningPhase::kMessage;  // by what may be a header
  bool has_reasoned_ = false;
  bool has_answered_ = false;
  std::optional<ToolCallParser> call_;  // follows the answer, if headers can name calls
};

}  // namespace moebius
