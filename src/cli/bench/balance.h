// `moebius bench balance`: what balancing the experts gains under skewed routing, and the gaps that it leaves.
#pragma once

#include <string>
#include <vector>

#include "bench/lockstep.h"
#include "launch/launch.h"

namespace moebius {

struct BenchBalanceOptions {
  LaunchOptions launch;
  std::vector<std::string> layouts{"tp", "ep"};
  Load decoding{256, 64};
  int distinct_tokens = 32;
  int steps = 512;
  bool json = false;
};

// Prints to standard output.
void bench_balance(const BenchBalanceOptions& options);

}  // namespace moebius
