// `moebius plan`: how a model would lie in the memory of GPUs that need not be there.
#pragma once

#include <optional>

#include "launch/launch.h"

namespace moebius {

struct PlanOptions {
  LaunchOptions launch;
  double gpu_bytes = 0.0;
  std::optional<int> gpus;  // unset: one for each rank
  bool json = false;
};

// Prints to standard output. Throws an Error if no layout fits.
void show_plan(const PlanOptions& options);

}  // namespace moebius
