#include "bench/workload/sizing.h"

#include <algorithm>
#include <functional>

#include "base/limits.h"

namespace moebius {
namespace {

// Goes back in time from the longest reply's end, so that each request adds itself to those that outlast it.
bool rollout_fits(Workload rollout, std::span<const Point> step_seconds, double seconds, std::int64_t cache_tokens) {
  std::ranges::sort(rollout, std::greater(), &Arrival::reply_tokens);
  std::int64_t prompt_tokens = 0;
  for (std::int64_t open = 1; open <= std::ssize(rollout); ++open) {
    const Arrival& ending = rollout[open - 1];
    const int steps = ending.reply_tokens - (open < std::ssize(rollout) ? rollout[open].reply_tokens : 0);
    seconds -= steps * interpolate(step_seconds, static_cast<double>(open));
    prompt_tokens += ending.prompt_tokens;
    if (seconds < 0 || prompt_tokens + (open * (ending.reply_tokens + kPageTokens)) > cache_tokens) {
      return false;
    }
  }
  return true;
}

}  // namespace

double largest_scale(const Workload& rollout, std::span<const Point> step_seconds, double seconds,
                     std::int64_t cache_tokens) {
  double scale = 1.0;
  while (scale > kSmallestScale &&
         !rollout_fits(with_replies_scaled(rollout, scale), step_seconds, seconds, cache_tokens)) {
    scale = std::max(0.9 * scale, kSmallestScale);
  }
  return scale;
}

}  // namespace moebius
