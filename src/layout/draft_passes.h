// A draft layer makes a step's drafts before the model runs, in one pass for each. A pass is a step of its own, in that
// layer's layout, with a row for each request that has drafts.
#pragma once

#include <vector>

#include "layout/step_shape.h"

namespace moebius {

struct DraftPasses {
  int count = 0;
  StepPlan plan;  // its segments are in the order of their verifications
  StepShape shape;
};

// There are none unless the capacity has a draft layer and the plan has drafts.
DraftPasses draft_passes_of(const StepPlan& plan, const Capacity& capacity);

inline int most_pass_rows(const Capacity& capacity) {
  return capacity.has_draft_layer ? capacity.rows_with_drafts / 2 : 0;
}

// As graph_sizes, for a pass.
std::vector<int> pass_sizes(const Capacity& capacity, Layout layout);

}  // namespace moebius
