// The limits on the kept tokens that replies hold.
#include "frontend/generation/kept_limit.h"

#include <gtest/gtest.h>

#include <deque>

#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

Output sample_that_kept(std::int64_t tokens) {
  return {.token =
              OutputToken{.lists = std::make_shared<TokenLists>(TokenLists{.kept = std::vector<TokenId>(tokens)})}};
}

TEST(KeptLimit, EndsARequestThatHoldsTooManyAndSparesUsualOnesWhenTheServerIsFull) {
  constexpr int kSamples = 256;
  const Output large = sample_that_kept(kMaxKeptTokens / kSamples);
  std::deque<KeptLimit> full(kMaxKeptTokensOfServer / kMaxKeptTokens);
  for (KeptLimit& request : full) {
    for (int sample = 0; sample < kSamples; ++sample) {
      ASSERT_FALSE(request.count(large));
    }
  }
  EXPECT_FALSE(KeptLimit().count(sample_that_kept(kUsualKeptTokens)));
  EXPECT_EQ(KeptLimit().count(large).value().status(), HttpStatus::kUnavailable);
  EXPECT_EQ(full.back().count(sample_that_kept(1)).value().status(), HttpStatus::kBadRequest);
  EXPECT_TRUE(full.back().count({.finish = Finish::kLength}));
  full.pop_back();
  EXPECT_FALSE(KeptLimit().count(large));
}

}  // namespace
}  // namespace moebius
