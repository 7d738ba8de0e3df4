// `moebius bench update`: how fast new weights go from device memory to their places, against a plain copy.
#pragma once

#include <string>
#include <vector>

#include "launch/launch.h"

namespace moebius {

struct BenchUpdateOptions {
  LaunchOptions launch;
  std::vector<std::string> layouts{"tp", "ep"};
  std::vector<int> bucket_mib{512, 4096};
  std::string dtype = "bfloat16";
  int rounds = 5;
  bool json = false;
};

// Prints to standard output.
void bench_update(const BenchUpdateOptions& options);

}  // namespace moebius
