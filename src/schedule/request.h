// A request for tokens, and the pieces its reply comes in.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/logits_processors.h"
#include "base/numbers.h"
#include "base/sampling.h"
#include "base/token_lists.h"
#include "layout/layout.h"
#include "layout/plans.h"

namespace moebius {

using RequestId = std::uint64_t;

struct TokenBias {
  TokenId token = 0;
  float bias = 0.0F;
};

struct Request {
  std::vector<TokenId> prompt;
  Sampling sampling;
  std::optional<int> max_tokens;     // unset: until the context is full. 0 only scores the prompt.
  std::vector<TokenId> stop_tokens;  // any of these ends the reply, and is its last token
  bool prompt_logprobs = false;
  int min_tokens = 0;  // that come before any of stop_tokens may
  Penalties penalties;
  std::vector<TokenBias> logit_bias;  // added before the penalties; of two for one token, the last counts
  bool masked = false;                // each token, the first too, awaits a mask of those allowed
  bool wants_routed_experts = false;  // needs Capacity::routed_experts_per_row
  int priority = 0;                   // lower runs sooner
  std::uint64_t cache_salt = 0;       // it shares KV only with requests of the same
  ListWishes lists;
};

enum class Finish : std::uint8_t {
  kStop,
  kLength,
  kCancelled,
  kFailed,  // with the engine, for a reason, or alone because its logits were not finite
};

struct OutputToken {
  TokenId token = 0;
  float logprob = 0.0F;
  std::vector<TokenLogprob> top;            // Sampling::top_logprobs of them
  std::shared_ptr<const TokenLists> lists;  // if tokens were named, or for a reply's token, the kept ones asked for
};

// What is new since the request's last output. Its final output, and no other, has `finish`.
struct Output {
  RequestId id = 0;
  std::vector<OutputToken> prompt;  // if asked for: every prompt token but the first, all in the first output
  std::optional<OutputToken> token;
  Layout layout = Layout::kTp;  // that computed `token`, or that the rolling switch was heading for
  bool rolling = false;         // whether `token` was computed in mid-switch, by layers of both layouts
  std::optional<Finish> finish;
  std::optional<double> queue_seconds;  // until its first step was planned; in the first output, if one was
  int cached_tokens = 0;                // of the prompt, that it did not have to prefill; in the first output

  // If asked for, in the final output: [prompt + reply - 1][layer][experts_per_token]. Empty if it had no token.
  std::vector<ExpertId> routed_experts;
  std::shared_ptr<const std::string> weight_version;  // that the engine had when it made this output
  std::shared_ptr<const std::string>
      unavailable_reason;  // with kFailed, if the engine turned it away: why it cannot generate
};

}  // namespace moebius
