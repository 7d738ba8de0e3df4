#include "bench/workload/workload.h"

#include <algorithm>
#include <boost/math/distributions/normal.hpp>
#include <cmath>
#include <numeric>

#include "base/random.h"

namespace moebius {
namespace {

constexpr int kLongestReplyTokens = 32768;
constexpr int kMedianPromptTokens = 120;
constexpr int kP99PromptTokens = 485;  // so that the longest of the paper's 18,432 would be its 1,352 or so

int log_normal_quantile(double share, int median, int p99) {
  const boost::math::normal normal;
  const double spread = std::log(1.0 * p99 / median) / quantile(normal, 0.99);
  return static_cast<int>(
      std::clamp<double>(std::round(median * std::exp(spread * quantile(normal, share))), 1, kLongestReplyTokens));
}

// The middles of `count` equal parts of (0, 1), shuffled.
std::vector<double> shuffled_shares(int count, std::uint64_t seed) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [seed](int index) { return mix_seed(seed, index); });
  std::vector<double> shares(count);
  std::ranges::transform(order, shares.begin(), [count](int index) { return (index + 0.5) / count; });
  return shares;
}

}  // namespace

Workload rollout_workload(int requests, int p99_reply_tokens) {
  const std::vector<double> prompts = shuffled_shares(requests, 1);
  const std::vector<double> replies = shuffled_shares(requests, 2);
  Workload workload(requests);
  for (int i = 0; i < requests; ++i) {
    workload[i] = {.prompt_tokens = log_normal_quantile(prompts[i], kMedianPromptTokens, kP99PromptTokens),
                   .reply_tokens = log_normal_quantile(replies[i], kMedianReplyTokens, p99_reply_tokens)};
  }
  return workload;
}

Workload bursty_workload(const Bursts& bursts) {
  Workload workload;
  std::uint32_t samples = 0;
  const auto unit = [&samples] { return double{random_unit(mix_seed(0, 3), samples++)}; };
  const auto between = [&](int low, int high) { return low + static_cast<int>(unit() * (high - low + 1)); };
  double end = 0.0;
  for (const auto& [seconds, rate] : {std::pair{bursts.burst_seconds, bursts.first_rate},
                                      {bursts.quiet_seconds, bursts.quiet_rate},
                                      {bursts.burst_seconds, bursts.second_rate}}) {
    double now = end;
    end += seconds;
    while (rate > 0.0 && (now -= std::log(unit()) / rate) < end) {
      workload.push_back({now, between(300, 700), between(800, 1200)});
    }
  }
  return workload;
}

Workload with_replies_scaled(Workload workload, double scale) {
  for (Arrival& arrival : workload) {
    arrival.reply_tokens = static_cast<int>(std::clamp(std::round(arrival.reply_tokens * scale), 1.0, 0x1p30));
  }
  return workload;
}

}  // namespace moebius
