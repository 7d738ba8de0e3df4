// Times switches: their phases at a given fill of the KV cache, and the gap that they leave between tokens.
#pragma once

#include <array>

#include "bench/lockstep.h"
#include "runtime/rank_group.h"

namespace moebius {

struct SwitchTiming {
  int requests = 0;
  double occupancy = 0.0;  // of TP's pages, which are never more than EP's
  double plan_seconds = 0.0;
  SwitchCost cost;
};

// Paused switches to each layout, as [layout]: the median of `rounds` by total time, after one that warms up. The real
// scheduler plans them, for requests that are admitted but never run, since bytes take as long whatever they are. The
// ranks must be in TP, and are left so.
std::array<SwitchTiming, 2> time_switches(RankGroup& ranks, int requests, double occupancy, int rounds,
                                          bool prefix_cache);

struct SwitchGap {
  double step_before_seconds = 0.0;  // medians
  double step_after_seconds = 0.0;
  double longest_gap_seconds = 0.0;
  SwitchReport report;
};

// Switches to EP and back while the load decodes, and returns what one of its requests saw, as [layout].
std::array<SwitchGap, 2> time_gaps(Engine& engine, const Load& load);

}  // namespace moebius
