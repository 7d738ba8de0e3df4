// The benchmarks that run identical work on static TP, static EP and switching, one engine after another.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "bench/sharing.h"
#include "bench/workload/workload.h"
#include "cli/report.h"
#include "launch/launch.h"

namespace moebius {

struct ComparisonOptions {
  LaunchOptions launch;
  // "tp" and "ep" run as with --no-switching, "switching" with launch's policy, and a policy's name with that policy.
  std::vector<std::string> systems{"tp", "ep", "switching"};
  bool json = false;
};

struct SweepOptions {
  ComparisonOptions comparison;
  std::vector<int> batches{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048};
  int context_tokens = 512;
  std::vector<bool> graphs{true, false};
  int warm_up_steps = 128;
  int steps = 32;
};

struct RolloutOptions {
  ComparisonOptions comparison;
  int requests = 2048;
  std::vector<int> tails{5000, 10386, 20000};  // the 99th percentiles of reply lengths
  double scale = 1.0;
};

struct TraceOptions {
  ComparisonOptions comparison;
  std::optional<std::filesystem::path> csv;  // in place of the bursts
  Bursts bursts;
  double speed_up = 1.0;
  double scale = 1.0;
  double bin_seconds = 1.0;
};

struct PrefixOptions {
  ComparisonOptions comparison{.systems = {"tp", "ep"}};
  SampledPrompts prompts;
  int rounds = 3;
};

// These print to standard output.
ReportJson bench_sweep(const SweepOptions& options);
ReportJson bench_rollout(const RolloutOptions& options);
void bench_trace(const TraceOptions& options);
void bench_prefix(const PrefixOptions& options);

}  // namespace moebius
