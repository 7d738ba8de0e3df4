// Plays a workload against an engine in real time, and records what its clients would see.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "bench/workload/workload.h"
#include "engine/engine.h"

namespace moebius {

// The tokens that came within a millisecond: in practice, one step's. Times count from the replay's start.
struct Delivery {
  double seconds = 0.0;
  std::int64_t tokens_so_far = 0;  // these included
  int load = 0;
  Layout layout = Layout::kTp;
  bool rolling = false;

  // Of each token but a request's first, since the one before it.
  int gaps = 0;
  double gap_sum_seconds = 0.0;
  double longest_gap_seconds = 0.0;
};

struct Replay {
  double seconds = 0.0;
  std::vector<double> first_token_seconds;  // [request], from when it was due
  std::vector<Delivery> deliveries;
  std::uint64_t switches = 0;
  std::uint64_t preemptions = 0;
};

using TokenProgress = std::function<void(std::int64_t done, std::int64_t total)>;

// The engine must be idle. Throws an Error at once if a request could never fit.
Replay replay(Engine& engine, const Workload& workload, const TokenProgress& progress);

// The time of a rollout that took the faster of two runs at each moment, and switched for free. A moment is a stretch
// of the same tokens in both runs, over which the load halves; finer ones would mostly pick the luckier noise.
double seconds_with_free_switches(const Replay& one, const Replay& another);

// What clients saw from one time until another. A mean of nothing is NaN.
struct Period {
  int arrivals = 0;
  double mean_first_token_seconds = 0.0;  // of those arrivals
  double p99_first_token_seconds = 0.0;
  double mean_gap_seconds = 0.0;  // of the tokens delivered
  double longest_gap_seconds = 0.0;
  int highest_load = 0;
  double ep_share = 0.0;  // of the deliveries
};
Period summarise(const Workload& workload, const Replay& replay, double from_seconds, double until_seconds);

}  // namespace moebius
