// What a request says about single tokens, whatever grammar it has: which may come at all, which words may not, and how
// long the reasoning may be.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "frontend/generation/sampling_params.h"
#include "text/reasoning_parser.h"
#include "text/reply_guide.h"

namespace moebius {

struct TokenRules {
  std::string_view field;                     // that asked for them, or the first of several
  TokenBits allowed;                          // empty if every token always is
  std::vector<std::vector<TokenId>> phrases;  // of which none may get its last token

  std::optional<int> reasoning_budget;  // the rest are for this
  const Tokenizer* tokenizer = nullptr;
  const ReasoningFormat* format = nullptr;
  const ToolFormat* calls = nullptr;  // if a header may name one, which is then no reasoning
  ReasoningPhase start = ReasoningPhase::kAnswer;
  std::vector<TokenId> closing;       // the marker that ends the reasoning
  std::vector<TokenId> last_closing;  // if the model then reasons again: that marker, and the answer's header
  int vocabulary = 0;
};

// Null if the params, which must be valid, ask for none. `model` must outlive the rules. `calls` is the
// format that the reply may have them in, or null.
std::shared_ptr<const TokenRules> token_rules_for(const SamplingParams& params, const ServedModel& model,
                                                  ReasoningPhase start, const ToolFormat* calls);

// Narrows what another guide allows. Until a budget runs low, it alone costs no masks.
class RuledGuide final : public ReplyGuide {
 public:
  // `inner` may be null.
  RuledGuide(std::shared_ptr<const TokenRules> rules, const ReplyGuide* inner);

  [[nodiscard]] std::unique_ptr<ReplyGuide> copy() const override;
  void own_lexer() override;
  [[nodiscard]] int free_tokens() const override;
  [[nodiscard]] bool stays_free(TokenId token) const override;
  [[nodiscard]] TokenBits allowed() override;
  void accept(TokenId token) override;
  [[nodiscard]] GrammarMemory memory() const override { return inner_ ? inner_->memory() : GrammarMemory(); }

 private:
  // That may come before the reasoning has to be closed.
  [[nodiscard]] int tokens_left() const;
  [[nodiscard]] const std::vector<TokenId>& closing() const {
    return was_closed_ ? rules_->last_closing : rules_->closing;
  }

  std::shared_ptr<const TokenRules> rules_;
  std::unique_ptr<ReplyGuide> inner_;
  std::vector<TokenId> reply_;  // kept only if there are phrases
  ReasoningParser reasoning_;
  int reasoning_tokens_ = 0;
  std::size_t closed_tokens_ = 0;  // of closing()
  bool was_closed_ = false;        // by the budget
};

}  // namespace moebius
