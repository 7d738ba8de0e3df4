// `moebius bench projection`: an estimate of the paper's model's decode steps on eight GPUs, from one.
#pragma once

#include <vector>

#include "cli/report.h"
#include "launch/launch.h"

namespace moebius {

struct ProjectionOptions {
  LaunchOptions launch;
  int requests = 2048;
  int context_tokens = 512;
  bool json = false;
};

// From `first`, and ending with `last`.
std::vector<int> doubling(int first, int last);

// Prints to standard output.
ReportJson bench_projection(const ProjectionOptions& options);

}  // namespace moebius
