// A request's biases, penalties and held-back stop tokens, as a list that is kept ready to be copied into each plan.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "base/logits_processors.h"
#include "schedule/request.h"

namespace moebius {

class TokenAdjustments {
 public:
  static bool needed_by(const Request& request);

  explicit TokenAdjustments(const Request& request);

  void add_to_reply(TokenId token);

  [[nodiscard]] int min_tokens() const { return min_tokens_; }
  [[nodiscard]] bool counts_reply() const { return penalties_ != Penalties{}; }
  // For the reply's token at `index`. That before it may be unseen. Leaves the mask and the place to the caller.
  [[nodiscard]] LogitsProcessors for_token(int index) const;
  [[nodiscard]] std::span<const TokenAdjustment> list() const { return list_; }

 private:
  TokenAdjustment& adjustment_of(TokenId token);

  Penalties penalties_;
  int min_tokens_;
  bool has_bias_;
  int reply_tokens_ = 0;
  std::vector<TokenAdjustment> list_;
  std::unordered_map<TokenId, std::size_t> places_;
};

}  // namespace moebius
