// `moebius bench machine`: tests a machine, repeats the paper's benchmarks on it, and writes one report.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "launch/launch.h"

namespace moebius {

struct MachineOptions {
  LaunchOptions launch;
  std::filesystem::path output = "moebius-report.html";
  double minutes = 10.0;
  std::optional<double> max_minutes;  // by default 15, or half as many again as `minutes` if that is more
  int requests = 2048;
  std::function<std::string(const std::string& error)> fit_advice = std::identity();
};

// Prints its progress to standard output. If a part fails, the report has the parts before it and the cause, which is
// then thrown as an Error. A part cannot be interrupted, so one that outlasts `max_minutes` ends the process instead.
void bench_machine(const MachineOptions& options);

}  // namespace moebius
