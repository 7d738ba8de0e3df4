// Graphs of a few layers each, for the small steps that no graph of a whole step can run: those with prompts, and those
// in mid-switch. Such a step is padded to one of a few batches, replays the spans that lie wholly in one layout, and
// launches the rest: its two ends, and a span that the boundary cuts.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layout/step_shape.h"

namespace moebius {

// Longer spans make fewer launches in a settled layout, and more at a boundary.
inline constexpr int kSpanLayers = 4;

// No batch of a span has more decode rows, or more rows of prompts. A larger step takes longer to run than to launch.
inline constexpr int kMostSpanRows = 256;
inline constexpr int kMostSpanChunks = 16;

// The batches that a layout's spans are captured at, by rising rows: of all requests under TP, of each rank under EP.
std::vector<BatchShape> span_batches(const Capacity& capacity, Layout layout);

// The index of the first of `batches` that can hold the step's rows in `layout`, if any can.
std::optional<int> pick_span_batch(const StepShape& shape, Layout layout, std::span<const BatchShape> batches);

// Gives the step `batch` in `layout`.
void pad_for_spans(StepShape& shape, const Capacity& capacity, Layout layout, const BatchShape& batch);

}  // namespace moebius
