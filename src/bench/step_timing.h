// Times whole steps of a running engine, as a client sees them: scheduling, sampling and delivery included.
#pragma once

#include "bench/lockstep.h"
#include "bench/roofline.h"

namespace moebius {

struct StepTiming {
  StepWork work;
  double seconds = 0.0;
  double launch_seconds = 0.0;  // that the host took to queue each of the engine's steps
  double idle_share = 0.0;      // of that time, in which the busiest rank had no step to run
  Layout layout = Layout::kTp;  // at the end
  std::uint64_t switches = 0;   // while it was timed
};

// These use the engine as bench/lockstep.h says.

// The mean of `steps` consecutive steps in which every request decodes, after some that are not timed.
StepTiming time_decode(Engine& engine, std::optional<Layout> layout, const Load& load, int steps,
                       int warm_up_steps = 4);
// From submitting the prompts to having a token for each: the median of `rounds`, after one that warms up.
StepTiming time_prefill(Engine& engine, Layout layout, const Load& load, int rounds);

}  // namespace moebius
