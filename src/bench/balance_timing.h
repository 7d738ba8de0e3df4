// Times the gaps between tokens while experts are swapped.
#pragma once

#include <cstdint>

#include "bench/lockstep.h"

namespace moebius {

struct BalanceGap {
  double imbalance_before = 0.0;
  double imbalance_after = 0.0;
  std::uint64_t swaps = 0;
  int moves = 0;
  double step_before_seconds = 0.0;  // medians
  double step_after_seconds = 0.0;
  // Over the median of the ordinary gaps just before, since steps shorten as the load evens out.
  double median_gap_over_step = 0.0;  // of the gaps that hold a move
  double longest_gap_over_step = 0.0;
  double longest_other_over_step = 0.0;  // of those that hold none, which shows the machine's own noise
};

// Decodes for so many steps on an engine that has not yet been balanced. Throws an Error if nothing moves in that time.
BalanceGap time_balancing(Engine& engine, Layout layout, const Load& load, int steps);

}  // namespace moebius
