// Holds the arguments of any tool call in a reply to a JSON object, in a format that has them as JSON. It leaves all
// else free: the text, the reasoning, and the call's name and spacing. Outside a call it compiles nothing and lets the
// engine run ahead.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "text/grammar.h"
#include "text/reasoning_parser.h"
#include "text/reply_guide.h"
#include "text/tool_call_parser.h"

namespace moebius {

class ArgumentsGuide final : public ReplyGuide {
 public:
  // `compiler` must outlive the guide. `reasoning` may be null if the reply begins in kAnswer.
  ArgumentsGuide(const GrammarCompiler& compiler, const ToolFormat& format, const ReasoningFormat* reasoning,
                 ReasoningPhase start);

  [[nodiscard]] std::unique_ptr<ReplyGuide> copy() const override { return std::make_unique<ArgumentsGuide>(*this); }
  [[nodiscard]] int free_tokens() const override;
  [[nodiscard]] bool stays_free(TokenId token) const override;
  [[nodiscard]] TokenBits allowed() override;
  void accept(TokenId token) override;

 private:
  [[nodiscard]] const GrammarMatcher& fresh_matcher();
  [[nodiscard]] bool opens_call(std::string_view text) const;

  const GrammarCompiler* compiler_;
  const ToolFormat* format_;
  std::optional<ReasoningParser> messages_;  // if their headers name the calls
  std::string_view recipient_;               // what marks such a header
  ToolCallParser calls_;
  std::optional<GrammarMatcher> fresh_;
  std::optional<GrammarMatcher> matcher_;  // from an opening marker until the text after its calls
};

}  // namespace moebius
