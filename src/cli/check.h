// `moebius check`: tests this machine, with no model to download.
#pragma once

#include "launch/launch.h"

namespace moebius {

struct CheckOptions {
  LaunchOptions launch;   // for its device and its back end
  double seconds = 30.0;  // of repeated runs
};

// Prints what it finds to standard output, and throws an Error if anything is wrong.
void run_check(const CheckOptions& options);

}  // namespace moebius
