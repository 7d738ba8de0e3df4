// What a trainer may want to know of a row of logits beyond its sample: logprobs of other tokens, in the distribution
// that it chooses, and which tokens the cuts kept. The cuts are top-k, top-p and min-p. Lists are made after sampling,
// and only for the rows that ask.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/logits_processors.h"
#include "base/sampling.h"

namespace moebius {

inline constexpr int kMaxNamedTokens = 1024;
// A larger set of kept tokens is given as a mask, and so without logprobs.
inline constexpr int kMaxScoredTokens = 8192;
// A logit below this is one that a mask or a held-back stop has ruled out.
inline constexpr float kLeastPossibleLogit = -1e19F;

enum class KeptTokens : std::uint8_t { kNone, kIds, kScored };

// A request's. All its logprobs are of one kind: the model's own, processed as Sampling says, or filtered too.
struct ListWishes {
  bool filtered = false;  // they are normalised over the kept tokens; needs Sampling::processed_logprob
  KeptTokens kept = KeptTokens::kNone;
  std::vector<TokenId> named;  // whose logprobs are wanted at every position that is scored
};

struct TokenLists {
  std::vector<TokenLogprob> named;
  // A greedy sample keeps only its own token. These logprobs are always filtered.
  std::vector<TokenId> kept;  // likeliest first, or by id if there are more than kMaxScoredTokens
  std::vector<float> kept_logprobs;
  float sampled_logprob = 0.0F;
  bool too_many_to_score = false;  // so kept_logprobs is empty, though it was asked for
};

// One row's lists as an operation takes them. They are runs of an array of TokenLogprobs, in the order of the methods.
struct ListedRow {
  Sampling sampling;
  std::int32_t sample = 0;  // the row of logits
  std::int32_t named = 0;
  bool filtered = false;
  bool lists_kept = false;
  std::size_t first = 0;

  // If it is filtered or lists them: how many tokens are kept, and the sample's logprob among them.
  [[nodiscard]] constexpr std::size_t summary() const { return first; }
  [[nodiscard]] constexpr std::size_t likeliest() const { return first + 1; }
  // The caller writes their ids.
  [[nodiscard]] constexpr std::size_t named_tokens() const { return likeliest() + sampling.top_logprobs; }
  // In any order; or if there are more than kMaxScoredTokens, the words of a TokenMask.
  [[nodiscard]] constexpr std::size_t kept_tokens() const { return named_tokens() + named; }
  [[nodiscard]] constexpr std::size_t end(int vocabulary) const {
    const int room = vocabulary <= kMaxScoredTokens
                         ? vocabulary
                         : std::max(int{kMaxScoredTokens}, ceil_div(mask_words_for(vocabulary), 2));
    return kept_tokens() + (lists_kept ? room : 0);
  }
};

}  // namespace moebius
