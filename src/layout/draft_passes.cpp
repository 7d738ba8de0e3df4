#include "layout/draft_passes.h"

#include <algorithm>

namespace moebius {

// A draft is sampled with the noise that the model will have for it, so the two agree as often as they can.
DraftPasses draft_passes_of(const StepPlan& plan, const Capacity& capacity) {
  DraftPasses passes;
  if (!capacity.has_draft_layer) {
    return passes;
  }
  passes.plan.tp_layers = plan.tp_layers == capacity.layers ? capacity.layers : 0;
  for (const Verification& verification : plan.verifications) {
    Segment segment = plan.segments[verification.segment];
    if (segment.drafts == 0) {
      continue;
    }
    passes.count = std::max(passes.count, segment.drafts);
    Sampling sampling = plan.logits_rows[verification.logits_row].sampling;
    sampling.top_logprobs = 0;
    sampling.processed_logprob = false;
    passes.plan.logits_rows.push_back({.segment = static_cast<int>(passes.plan.segments.size()), .sampling = sampling});
    segment.length = 1;
    segment.drafts = 0;
    segment.first_token = Segment::kLastSampled;
    passes.plan.segments.push_back(segment);
  }
  if (passes.count > 0) {
    passes.shape = shape_of(passes.plan, capacity);
  }
  return passes;
}

std::vector<int> pass_sizes(const Capacity& capacity, Layout layout) {
  std::vector<int> sizes = graph_sizes(capacity, layout);
  const int most = most_pass_rows(capacity);
  if (std::erase_if(sizes, [&](int size) { return size >= most; }) > 0 && most > 0) {
    sizes.push_back(most);
  }
  return sizes;
}

}  // namespace moebius
