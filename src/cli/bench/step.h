// `moebius bench step`: whole steps, timed against the hardware's roofline.
#pragma once

#include <vector>

#include "bench/step_timing.h"
#include "launch/launch.h"

namespace moebius {

struct BenchStepOptions {
  LaunchOptions launch;
  std::vector<Layout> layouts;  // empty: TP, and with several ranks EP too
  std::vector<Load> decodes;    // if there are neither, a few of these
  std::vector<Load> prefills;
  int arriving_tokens = 0;  // if not 0, each of the decodes is timed again beside prompts of this length
  int drafts = 0;           // that each decode verifies
  bool masked = false;      // each of them is timed again with a mask for every token
  Sampling sampling;
  int steps = 32;
  int rounds = 3;
  Ceilings ceilings;  // those that are not 0 replace the measured ones
  bool json = false;
};

// Prints to standard output.
void bench_step(const BenchStepOptions& options);

}  // namespace moebius
