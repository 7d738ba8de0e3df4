#include "bench/workload/sizing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/limits.h"

namespace moebius {
namespace {

constexpr std::array<Point, 3> kStepSeconds{{{1, 0.002}, {8, 0.004}, {64, 0.02}}};

bool fits_step_by_step(const Workload& rollout, double seconds, std::int64_t cache_tokens) {
  for (int step = 1;; ++step) {
    int open = 0;
    std::int64_t held = 0;
    for (const Arrival& request : rollout) {
      if (request.reply_tokens >= step) {
        ++open;
        held += request.prompt_tokens + step + kPageTokens;
      }
    }
    if (open == 0) {
      return true;
    }
    seconds -= interpolate(kStepSeconds, open);
    if (seconds < 0 || held > cache_tokens) {
      return false;
    }
  }
}

TEST(Interpolate, IsStraightBetweenPointsAndLevelBeyondThem) {
  EXPECT_DOUBLE_EQ(interpolate(kStepSeconds, 0), 0.002);
  EXPECT_DOUBLE_EQ(interpolate(kStepSeconds, 8), 0.004);
  EXPECT_DOUBLE_EQ(interpolate(kStepSeconds, 22), 0.008);
  EXPECT_DOUBLE_EQ(interpolate(kStepSeconds, 100), 0.02);
}

TEST(LargestScale, FitsWhereOneANinthLargerDoesNot) {
  std::mt19937 generator(1);
  int limited = 0;
  for (int round = 0; round < 20; ++round) {
    const Workload rollout = rollout_workload(std::uniform_int_distribution(1, 64)(generator), 5000);
    const double seconds = std::uniform_real_distribution(1.0, 30.0)(generator);
    const int tokens = std::uniform_int_distribution(20'000, 60'000)(generator);
    const double scale = largest_scale(rollout, kStepSeconds, seconds, tokens);
    EXPECT_TRUE(fits_step_by_step(with_replies_scaled(rollout, scale), seconds, tokens)) << round;
    if (scale < 1) {
      ++limited;
      EXPECT_FALSE(fits_step_by_step(with_replies_scaled(rollout, scale / 0.9), seconds, tokens)) << round;
    }
  }
  EXPECT_GT(limited, 5);
}

TEST(LargestScale, IsTheSmallestWhenNoTimeIsLeft) {
  EXPECT_EQ(largest_scale(rollout_workload(8, 5000), kStepSeconds, -1.0, 1'000'000), kSmallestScale);
}

}  // namespace
}  // namespace moebius
