// The workloads of arXiv 2606.26607, section 6. The same options always give the same requests.
#pragma once

#include <vector>

namespace moebius {

struct Arrival {
  double seconds = 0.0;
  int prompt_tokens = 0;
  int reply_tokens = 0;
  bool operator==(const Arrival&) const = default;
};
using Workload = std::vector<Arrival>;  // by rising time

inline constexpr int kMedianReplyTokens = 1510;

// Every prompt at once. Lengths are evenly spaced quantiles of log-normal distributions, so that a small batch has the
// median and the tail asked for too.
Workload rollout_workload(int requests, int p99_reply_tokens);

// Two bursts around a quiet period, with Poisson arrivals. Rates are requests a second.
struct Bursts {
  double burst_seconds = 10.0;
  double quiet_seconds = 300.0;
  double first_rate = 80.0;
  double quiet_rate = 3.0;
  double second_rate = 120.0;
};
Workload bursty_workload(const Bursts& bursts);

// Keeps at least one token of each reply.
Workload with_replies_scaled(Workload workload, double scale);

}  // namespace moebius
