// Speculative decoding. A draft is a token that a step runs before the model has chosen it. It is accepted exactly if
// the row before it samples that token, so drafts change how soon a reply comes and never what it says.
#pragma once

#include <array>
#include <cstdint>

#include "base/limits.h"
#include "base/mixer.h"
#include "base/numbers.h"

namespace moebius {

// Of one request in a step. A window's ring has a page to spare, so rejected drafts overwrite nothing that is needed.
inline constexpr int kMaxDrafts = kPageTokens - 1;
// A batch with drafts has no more decode rows. With more, a row takes nearly as long as the token that it may yield.
inline constexpr int kMostRowsWithDrafts = 256;
// What the delta rule keeps of a draft for each value head: its query, key and value as projected, and two strengths.
inline constexpr int kDeltaDraftBytes = (3 * kDeltaHeadSize * 2) + 16;

// The tokens that a request is expected to have from `position` on. The host plans a step before it has the last one's
// tokens, so a guess starts at one that it has. The device takes the drafts that follow the request's real last token,
// or none if the guess has another in its place.
struct Guess {
  std::int32_t position = 0;
  std::int32_t count = 0;
  bool is_blind = false;  // its drafts are taken whatever that token is
  std::array<TokenId, 2 * (kMaxDrafts + 1)> tokens{};
};

// What became of a request's drafts in a step.
struct Acceptance {
  std::int32_t taken = 0;  // the rest of those planned were padding
  std::int32_t accepted = 0;
};

}  // namespace moebius
