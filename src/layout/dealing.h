// In TP any rank can sample any request. A graph must be ready for whichever ranks a step may name, so across nodes it
// would send every row of logits to every node. There, a step of decodes deals its rows out to the ranks in turn.
#pragma once

#include <optional>

#include "layout/step_shape.h"

namespace moebius {

// How many of so many rows each rank is dealt.
PerRank dealt_samples(int rows, int ranks);

// The same step with other owners. Nothing unless it only decodes in TP, and what each rank is dealt fits its buffers.
std::optional<StepPlan> deal_samples(const StepPlan& plan, const Capacity& capacity);

}  // namespace moebius
