// How a token is chosen from a row of logits, and what is reported about it.
#pragma once

#include <array>
#include <cstdint>

#include "base/limits.h"
#include "base/numbers.h"

namespace moebius {

// Temperature comes first, then min-p and top-k, then top-p over what they left. Tokens of equal logit stay or go
// together.
struct Sampling {
  float temperature = 1.0F;  // 0 is greedy: the lowest id of the highest logit
  float top_p = 1.0F;        // a token stays if the likelier ones hold less than this much probability
  std::int32_t top_k = 0;    // a token stays if fewer than this many are likelier; 0 is off
  std::int32_t top_logprobs = 0;
  std::uint64_t seed = 0;
  float min_p = 0.0F;  // a token stays if it has at least this share of the likeliest one's probability
  // A sampled token's logprob is then taken after logits processors and temperature, as trainers want it, and before
  // any cut.
  bool processed_logprob = false;
};

// Unless they are processed, logprobs are the model's own: before any logits processor, and before temperature.
struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0.0F;
  bool operator==(const TokenLogprob&) const = default;
};

// Likeliest first, ties by lowest id. Only the first Sampling::top_logprobs entries mean anything.
using TopTokens = std::array<TokenLogprob, kMaxTopLogprobs>;

}  // namespace moebius
