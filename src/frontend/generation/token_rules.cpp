#include "frontend/generation/token_rules.h"

#include <algorithm>
#include <limits>
#include <span>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/logits_processors.h"

namespace moebius {
namespace {

// As far as the engine plans ahead of the last token that a guide has seen.
constexpr int kTokensAhead = 3;

TokenBits every_token(int vocabulary) {
  TokenBits bits(mask_words_for(vocabulary), ~0U);
  bits.back() >>= (bits.size() * 32) - vocabulary;
  return bits;
}

TokenBits only_tokens(std::span<const TokenId> tokens, int vocabulary) {
  TokenBits bits(mask_words_for(vocabulary));
  for (const TokenId token : tokens) {
    set_allowed(bits, token, true);
  }
  return bits;
}

// As in vLLM, a word is the tokens that spell it at the start of a text, and those that spell it after a space.
void forbid_word(std::string_view word, const Tokenizer& tokenizer, TokenRules& rules) {
  const std::size_t first = word.find_first_not_of(kWhitespace);
  const std::string bare(first == std::string_view::npos ? word : word.substr(first));
  for (const std::string& spelling : {bare, " " + bare}) {
    std::vector<TokenId> tokens = tokenizer.encode(spelling, SpecialTokens::kWithout);
    if (tokens.empty() || tokens.back() >= rules.vocabulary) {
      continue;
    }
    if (tokens.size() == 1) {
      set_allowed(rules.allowed, tokens.front(), false);
    } else {
      rules.phrases.push_back(std::move(tokens));
    }
  }
}

std::string way_to_answer(const ReasoningFormat& format) {
  std::string text(format.close);
  if (const auto& header = format.header) {
    text.append(header->start).append(format.open).append(header->answer_channel).append(header->end);
  }
  return text;
}

}  // namespace

std::shared_ptr<const TokenRules> token_rules_for(const SamplingParams& params, const ServedModel& model,
                                                  ReasoningPhase start, const ToolFormat* calls) {
  TokenRules rules{.vocabulary = model.spec.vocabulary};
  if (params.thinking_token_budget && start != ReasoningPhase::kAnswer) {
    rules.field = "thinking_token_budget";
    rules.reasoning_budget = params.thinking_token_budget;
    rules.tokenizer = &*model.tokenizer;
    rules.format = model.syntax.reasoning;
    rules.calls = calls != nullptr && calls->in_header ? calls : nullptr;
    rules.start = start;
    rules.closing = model.tokenizer->encode(rules.format->close, SpecialTokens::kWithout);
    rules.last_closing = model.tokenizer->encode(way_to_answer(*rules.format), SpecialTokens::kWithout);
    validate_token_ids(rules.closing, rules.field, rules.vocabulary);
    validate_token_ids(rules.last_closing, rules.field, rules.vocabulary);
  }
  if (params.allowed_token_ids) {
    rules.field = "allowed_token_ids";
    rules.allowed = only_tokens(*params.allowed_token_ids, rules.vocabulary);
  } else if (!params.bad_words.empty()) {
    rules.field = "bad_words";
    rules.allowed = every_token(rules.vocabulary);
  }
  for (const std::string& word : params.bad_words) {
    forbid_word(word, *model.tokenizer, rules);
  }
  return rules.field.empty() ? nullptr : std::make_shared<const TokenRules>(std::move(rules));
}

RuledGuide::RuledGuide(std::shared_ptr<const TokenRules> rules, const ReplyGuide* inner)
    : rules_(std::move(rules)),
      inner_(inner == nullptr ? nullptr : inner->copy()),
      reasoning_(rules_->format, rules_->start, rules_->calls) {}

std::unique_ptr<ReplyGuide> RuledGuide::copy() const { return std::make_unique<RuledGuide>(rules_, inner_.get()); }

void RuledGuide::own_lexer() {
  if (inner_) {
    inner_->own_lexer();
  }
}

int RuledGuide::free_tokens() const {
  return rules_->allowed.empty() ? std::min(inner_ ? inner_->free_tokens() : kTokensAhead, tokens_left()) : 0;
}

bool RuledGuide::stays_free(TokenId token) const {
  const int free = free_tokens();
  return free > 0 && tokens_left() > free && (!inner_ || inner_->stays_free(token));
}

TokenBits RuledGuide::allowed() {
  if (tokens_left() == 0) {
    return only_tokens(std::span(closing()).subspan(closed_tokens_, 1), rules_->vocabulary);
  }
  TokenBits allowed = rules_->allowed.empty() ? every_token(rules_->vocabulary) : rules_->allowed;
  if (inner_ && inner_->free_tokens() == 0) {
    std::ranges::transform(allowed, inner_->allowed(), allowed.begin(), std::bit_and());
  }
  for (const std::vector<TokenId>& phrase : rules_->phrases) {
    if (phrase.size() <= reply_.size() + 1 && std::equal(phrase.rbegin() + 1, phrase.rend(), reply_.rbegin())) {
      set_allowed(allowed, phrase.back(), false);
    }
  }
  if (std::ranges::all_of(allowed, std::logical_not())) {
    throw Error("`allowed_token_ids` or `bad_words` rules out every token that could come next");
  }
  return allowed;
}

void RuledGuide::accept(TokenId token) {
  if (inner_) {
    inner_->accept(token);
  }
  if (!rules_->phrases.empty()) {
    reply_.push_back(token);
  }
  if (rules_->reasoning_budget) {
    if (tokens_left() == 0 && ++closed_tokens_ == closing().size()) {
      closed_tokens_ = 0;
      was_closed_ = true;
    }
    reasoning_tokens_ += reasoning_.is_reasoning() ? 1 : 0;
    std::string reasoning;
    std::string answer;
    reasoning_.push(rules_->tokenizer->token_bytes(token), reasoning, answer);
  }
}

int RuledGuide::tokens_left() const {
  const int left = std::max(rules_->reasoning_budget.value_or(0) - reasoning_tokens_, 0);
  if (reasoning_.is_reasoning() || (closed_tokens_ > 0 && reasoning_.in_header())) {
    return left;
  }
  // The opening marker is one more, and no more than that matter.
  const bool may_open = reasoning_.phase() == ReasoningPhase::kUndecided || reasoning_.in_header();
  return may_open ? std::min(left, kTokensAhead) + 1 : std::numeric_limits<int>::max();
}

}  // namespace moebius
