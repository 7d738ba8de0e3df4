// Changes to a row of logits before a token is sampled from it: a mask, biases and penalties. Each step brings its own,
// so the device keeps no state for them, and a switch or a preemption has none to move.
#pragma once

#include <cstdint>
#include <vector>

#include "base/numbers.h"

namespace moebius {

// As in vLLM. The first two count the reply's tokens; the third, the prompt's too.
struct Penalties {
  float presence = 0.0F;    // is subtracted once
  float frequency = 0.0F;   // is subtracted for each time
  float repetition = 1.0F;  // divides a positive logit, and multiplies a negative one
  bool operator==(const Penalties&) const = default;
};

// Bit t % 32 of word t / 32 allows token t.
using TokenMask = std::vector<std::uint32_t>;
constexpr int mask_words_for(int vocabulary) { return ceil_div(vocabulary, 32); }
constexpr bool allows(const std::uint32_t* mask, TokenId token) {
  return ((mask[token / 32] >> (token % 32)) & 1U) != 0;
}

// What a request has to say about one token.
struct TokenAdjustment {
  TokenId token = 0;
  float bias = 0.0F;
  std::uint32_t replies : 30 = 0;  // how often the reply has it
  std::uint32_t in_prompt : 1 = 0;
  std::uint32_t stops : 1 = 0;
};
inline constexpr int kTokenAdjustmentWords = sizeof(TokenAdjustment) / sizeof(std::uint32_t);

// One row's logits processors. In an array of words they have a mask, if any, and then TokenAdjustments, no two for one
// token.
struct LogitsProcessors {
  std::int32_t first_word = 0;
  std::int32_t mask_words = 0;
  std::int32_t tokens = 0;
  Penalties penalties;
  bool holds_back_stops = false;
  bool counts_last_sampled = false;  // the reply also has the token last sampled for the slot, unseen by the host

  [[nodiscard]] constexpr int words() const { return mask_words + (tokens * kTokenAdjustmentWords); }
  [[nodiscard]] constexpr bool any() const { return words() > 0 || counts_last_sampled; }

  // `last_sampled` is negative unless it counts.
  [[nodiscard]] constexpr float apply(float logit, const TokenAdjustment& adjustment, TokenId last_sampled) const {
    // Far above the masked tokens, so that a mask that allows nothing else can still end the reply.
    constexpr float kHeldBack = -1e20F;
    const auto replies = static_cast<float>(adjustment.replies + (adjustment.token == last_sampled ? 1 : 0));
    logit += adjustment.bias;
    if (replies > 0.0F || adjustment.in_prompt != 0) {
      logit = logit > 0.0F ? logit / penalties.repetition : logit * penalties.repetition;
    }
    logit -= (replies * penalties.frequency) + (replies > 0.0F ? penalties.presence : 0.0F);
    return holds_back_stops && adjustment.stops != 0 ? kHeldBack : logit;
  }
};

}  // namespace moebius
