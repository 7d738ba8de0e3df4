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
  ReasoningPhase start = ReasoningPhase::kAnswer;
  std::vector<TokenId> closing;  // the marker that ends the reasoning
  int vocabulary = 0;
};

// Null if the params, which must be valid, ask for none. `model` must outlive the rules.
std::shared_ptr<const TokenRules> token_rules_for(const SamplingParams& params, const ServedModel& model,
                                                  ReasoningPhase start);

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

  std::shared_ptr<const TokenRules> rules_;
  std::unique_ptr<ReplyGuide> inner_;
  std::vector<TokenId> reply_;  // kept only if there are phrases
  ReasoningParser reasoning_;
  int reasoning_tokens_ = 0;
  std::size_t closed_tokens_ = 0;  // of the closing marker
};

}  // namespace moebius
