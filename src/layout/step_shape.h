// A rank's part of a step: how many rows it has of each kind, and which row each segment starts at.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/limits.h"
#include "layout/capacity.h"
#include "layout/plans.h"

namespace moebius {

// Decodes come first, each with its drafts, and then the other segments, called chunks.
struct BatchShape {
  int rows = 0;
  int decode_rows = 0;
  int chunks = 0;

  [[nodiscard]] int chunk_rows() const { return rows - decode_rows; }
};

using PerRank = std::array<int, kMaxRanks>;

// All that decides which operations a step calls, and with what sizes and addresses. The same for every rank.
struct StepShape {
  int tp_layers = 0;
  BatchShape tp;                         // every segment; empty if no layer is TP
  std::array<BatchShape, kMaxRanks> ep;  // the segments of each owner; empty if no layer is EP
  int logit_rows = 0;
  PerRank samples{};      // each owner's rows of logits; in a graph, the most that it can have
  bool in_spans = false;  // whether its batches are padded as layout/spans.h says
  bool has_drafts = false;
};

// The exact shape, with no padding. Checks that the plan is within the capacity.
StepShape shape_of(const StepPlan& plan, const Capacity& capacity);

// The row counts that a layout's graphs are captured at, rising: in all under TP, on each rank under EP.
std::vector<int> graph_sizes(const Capacity& capacity, Layout layout, bool with_drafts = false);

// The shape of a step padded to a graph's size.
StepShape graph_shape(const Capacity& capacity, Layout layout, int size, bool with_drafts = false);

// The index of the smallest of `sizes` that can run a step of this exact shape in `layout`, if any can.
std::optional<int> pick_graph(const StepShape& shape, const Capacity& capacity, Layout layout,
                              std::span<const int> sizes);

inline constexpr int kEveryOwner = -1;
inline constexpr std::int32_t kNoRow = -1;

// Sets first_rows[i] to the row of segment i in the batch of `owner`, or to kNoRow if it is another owner's.
void place_segments(std::span<const Segment> segments, int owner, const BatchShape& batch,
                    std::span<std::int32_t> first_rows);

}  // namespace moebius
