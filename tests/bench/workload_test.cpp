#include "bench/workload/workload.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "bench/statistics.h"

namespace moebius {
namespace {

std::vector<double> each(const Workload& workload, int Arrival::* field) {
  std::vector<double> values(workload.size());
  std::ranges::transform(workload, values.begin(), field);
  return values;
}

TEST(Workload, ARolloutHasTheMedianAndTheTailAskedFor) {
  for (const int tail : {5000, 10386, 20000}) {
    const Workload workload = rollout_workload(2048, tail);
    const std::vector<double> replies = each(workload, &Arrival::reply_tokens);
    EXPECT_NEAR(quantile(each(workload, &Arrival::prompt_tokens), 0.5), 120, 1);
    EXPECT_NEAR(quantile(replies, 0.5), 1510, 2);
    EXPECT_NEAR(quantile(replies, 0.99), tail, 0.01 * tail);
    EXPECT_LE(quantile(replies, 1.0), 32768);
    EXPECT_FALSE(std::ranges::is_sorted(replies));
  }
}

TEST(Workload, BurstsComeAtTheirRates) {
  const Workload workload = bursty_workload({});
  const auto rate = [&](double from, double until) {
    return static_cast<double>(std::ranges::count_if(
               workload, [&](const Arrival& arrival) { return arrival.seconds >= from && arrival.seconds < until; })) /
           (until - from);
  };
  EXPECT_TRUE(std::ranges::is_sorted(workload, {}, &Arrival::seconds));
  EXPECT_NEAR(rate(0, 10), 80, 8);
  EXPECT_NEAR(rate(10, 310), 3, 0.3);
  EXPECT_NEAR(rate(310, 320), 120, 12);
  EXPECT_LT(workload.back().seconds, 320);
}

TEST(Workload, ScalingKeepsATokenOfEveryReply) {
  EXPECT_EQ(with_replies_scaled({{0.5, 9, 80}, {1.0, 9, 2}}, 0.125), (Workload{{0.5, 9, 10}, {1.0, 9, 1}}));
}

}  // namespace
}  // namespace moebius
