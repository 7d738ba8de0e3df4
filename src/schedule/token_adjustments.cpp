#include "schedule/token_adjustments.h"

namespace moebius {

bool TokenAdjustments::needed_by(const Request& request) {
  return request.penalties != Penalties{} || request.min_tokens > 0 || !request.logit_bias.empty();
}

TokenAdjustments::TokenAdjustments(const Request& request)
    : penalties_(request.penalties), min_tokens_(request.min_tokens), has_bias_(!request.logit_bias.empty()) {
  for (const auto& [token, bias] : request.logit_bias) {
    adjustment_of(token).bias = bias;
  }
  if (min_tokens_ > 0) {
    for (const TokenId token : request.stop_tokens) {
      adjustment_of(token).stops = 1;
    }
  }
  if (penalties_.repetition != 1.0F) {
    for (const TokenId token : request.prompt) {
      adjustment_of(token).in_prompt = 1;
    }
  }
}

void TokenAdjustments::add_to_reply(TokenId token) {
  ++reply_tokens_;
  if (counts_reply()) {
    ++adjustment_of(token).replies;
  }
}

LogitsProcessors TokenAdjustments::for_token(int index) const {
  const bool holds_back_stops = index < min_tokens_;
  if (!holds_back_stops && !has_bias_ && !counts_reply()) {
    return {};
  }
  return {.tokens = static_cast<std::int32_t>(list_.size()),
          .penalties = penalties_,
          .holds_back_stops = holds_back_stops,
          .counts_last_sampled = counts_reply() && index > reply_tokens_};
}

TokenAdjustment& TokenAdjustments::adjustment_of(TokenId token) {
  const auto [place, is_new] = places_.try_emplace(token, list_.size());
  return is_new ? list_.emplace_back(TokenAdjustment{.token = token}) : list_[place->second];
}

}  // namespace moebius
