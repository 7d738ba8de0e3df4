// Holds a reply's answer to a grammar, and leaves its reasoning free.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/constraint.h"
#include "text/grammar.h"
#include "text/header_matcher.h"
#include "text/marker_scanner.h"
#include "text/reasoning_parser.h"
#include "text/reply_guide.h"

namespace moebius {

// Free text never goes through the grammar, so it costs next to nothing.
class Guide final : public ReplyGuide {
 public:
  // `compiler` must outlive the guide. `reasoning` may be null if the reply begins in kAnswer.
  Guide(const GrammarCompiler& compiler, const Constraint& constraint, const ReasoningFormat* reasoning,
        ReasoningPhase start);

  [[nodiscard]] std::unique_ptr<ReplyGuide> copy() const override { return std::make_unique<Guide>(*this); }
  void own_lexer() override { matcher_.own_lexer(); }
  [[nodiscard]] TokenBits allowed() override;
  void accept(TokenId token) override;
  [[nodiscard]] GrammarMemory memory() const override { return matcher_.memory(); }

 private:
  [[nodiscard]] TokenBits free_text(TokenBits allowed, const MarkerScanner& awaited) const;
  void follow_headers(TokenId token, bool was_in_header);
  void allow_gap(TokenBits& allowed) const;
  [[nodiscard]] bool may_follow_trigger(std::string_view marker, std::string_view text) const;
  void forbid_bad_heads(TokenBits& allowed) const;
  [[nodiscard]] std::optional<std::string> read_trigger(char byte);
  void find_bad_triggers(std::string_view marker);
  [[nodiscard]] bool reasoning_ends_with_answer() const;

  const GrammarCompiler* compiler_;
  const ToolFormat* calls_;
  const ToolFormat* trigger_format_;
  GrammarMatcher matcher_;
  ReasoningParser reasoning_;
  std::optional<HeaderMatcher> headers_;
  std::optional<MarkerScanner> trigger_;  // until it is met
  std::vector<TokenId> bad_triggers_;     // tokens that have all of it, and go on as the grammar does not
  std::set<std::string> heads_;           // of bare calls, up to the byte that ends the name
  std::string line_;                      // the answer's last, until the trigger

  std::vector<TokenId> opening_;  // the tokens of the opening marker that are still to come, last first
  bool opening_begun_ = false;
  bool grammar_takes_opening_ = false;  // its first token can also begin the answer, and then does
};

}  // namespace moebius
