// `moebius check`: tests this machine, with no model to download.
#pragma once

#include <functional>
#include <string>

#include "check/checkup.h"
#include "launch/launch.h"

namespace moebius {

struct CheckOptions {
  LaunchOptions launch;   // for its device and its back end
  double seconds = 30.0;  // of repeated runs
  std::function<std::string(const std::string& error)> fit_advice = std::identity();
};

// Prints each finding to standard output and tells it. Returns whether all were good.
bool print_checkup(const CheckOptions& options, const std::function<void(const Finding&)>& tell);

// Does that, and throws an Error if anything is wrong.
void run_check(const CheckOptions& options);

}  // namespace moebius
