// `moebius bench switch`: what a switch costs, beside the other ways to change layout.
#pragma once

#include <vector>

#include "bench/lockstep.h"
#include "cli/report.h"
#include "launch/launch.h"

namespace moebius {

struct BenchSwitchOptions {
  LaunchOptions launch;
  int requests = 2048;
  std::vector<double> occupancies{0, 25, 50, 75, 100};  // percent
  int rounds = 3;
  Load decoding{256, 1024};  // while the gaps between tokens are measured
  bool json = false;
};

// Prints to standard output.
ReportJson bench_switch(const BenchSwitchOptions& options);

}  // namespace moebius
