#include "cli/bench/balance.h"

#include <algorithm>

#include "bench/balance_timing.h"
#include "cli/bench/systems.h"

namespace moebius {

void bench_balance(const BenchBalanceOptions& options) {
  Report report(options.json);
  Systems systems(options.launch, "balance", report);
  EngineOptions& engine = systems.launch().engine;
  engine.pinned = true;
  engine.policy.high = 1;  // a threshold that is given needs no calibration
  Load load = options.decoding;
  load.distinct_tokens = options.distinct_tokens;
  engine.runtime.deployment.max_num_seqs = std::min(engine.runtime.deployment.max_num_seqs, load.requests);

  report.begin_table("cases", {{"layout", "layout"},
                               {"imbalance before", "imbalance_before", 2},
                               {"after", "imbalance_after", 2},
                               {"swaps", "swaps"},
                               {"moves", "moves"},
                               {"step before ms", "step_before_seconds", 2, 1e3},
                               {"  after", "step_after_seconds", 2, 1e3},
                               {"gap over step: median", "median_gap_over_step", 2},
                               {"longest", "longest_gap_over_step", 2},
                               {"longest without a move", "longest_other_over_step", 2}});
  for (const std::string& word : options.layouts) {
    const Layout layout = word == name(Layout::kTp) ? Layout::kTp : Layout::kEp;
    // A server that never leaves TP has nothing to balance.
    const auto started = systems.start(layout == Layout::kTp ? "switching" : word);
    const BalanceGap gap = time_balancing(*started, layout, load, options.steps);
    report.add_row({{"layout", word},
                    {"requests", load.requests},
                    {"prompt_tokens", load.prompt_tokens},
                    {"imbalance_before", gap.imbalance_before},
                    {"imbalance_after", gap.imbalance_after},
                    {"swaps", gap.swaps},
                    {"moves", gap.moves},
                    {"step_before_seconds", gap.step_before_seconds},
                    {"step_after_seconds", gap.step_after_seconds},
                    {"median_gap_over_step", gap.median_gap_over_step},
                    {"longest_gap_over_step", gap.longest_gap_over_step},
                    {"longest_other_over_step", gap.longest_other_over_step}});
  }
  report.finish();
}

}  // namespace moebius
