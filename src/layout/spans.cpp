#include "layout/spans.h"

#include <algorithm>

namespace moebius {
namespace {

bool holds(const BatchShape& room, const BatchShape& batch) {
  return batch.decode_rows <= room.decode_rows && batch.chunk_rows() <= room.chunk_rows() &&
         batch.chunks <= room.chunks;
}

}  // namespace

// Both kinds of rows go by powers of two. A batch with far fewer of one kind would save too little padding to be worth
// its graphs.
std::vector<BatchShape> span_batches(const Capacity& capacity, Layout layout) {
  if (!capacity.runs(layout)) {
    return {};
  }
  const bool is_tp = layout == Layout::kTp;
  const int own_budget = is_tp ? capacity.tp_step_tokens : capacity.ep_step_tokens;
  const int budget = capacity.switches() && !is_tp ? std::min(own_budget, capacity.tp_step_tokens) : own_budget;
  const int most_decodes =
      is_tp ? std::min(capacity.slots, kMostSpanRows) : std::min(capacity.slots_per_rank, kMostSpanRows / 2);

  std::vector<BatchShape> batches;
  for (int size = 16; size / 2 < std::max(most_decodes, 16); size *= 2) {
    const int decodes = std::min(size, most_decodes);
    const auto add = [&](int chunk_rows) {
      if (decodes + chunk_rows <= budget) {
        batches.push_back({decodes + chunk_rows, decodes, std::min(chunk_rows / 4, kMostSpanChunks)});
      }
    };
    if (capacity.switches()) {
      add(0);
    }
    const int most_chunk_rows = size < most_decodes ? std::min(8 * size, kMostSpanRows) : kMostSpanRows;
    for (int chunk_rows = std::max(32, size / 4); chunk_rows <= most_chunk_rows; chunk_rows *= 2) {
      add(chunk_rows);
    }
  }
  std::ranges::stable_sort(batches, {}, &BatchShape::rows);
  return batches;
}

std::optional<int> pick_span_batch(const StepShape& shape, Layout layout, std::span<const BatchShape> batches) {
  const auto found = std::ranges::find_if(batches, [&](const BatchShape& room) {
    return layout == Layout::kTp
               ? holds(room, shape.tp)
               : std::ranges::all_of(shape.ep, [&](const BatchShape& batch) { return holds(room, batch); });
  });
  return found == batches.end() ? std::nullopt : std::optional(static_cast<int>(found - batches.begin()));
}

void pad_for_spans(StepShape& shape, const Capacity& capacity, Layout layout, const BatchShape& batch) {
  shape.in_spans = true;
  if (layout == Layout::kTp) {
    shape.tp = batch;
  } else {
    std::fill_n(shape.ep.begin(), capacity.ranks, batch);
  }
}

}  // namespace moebius
