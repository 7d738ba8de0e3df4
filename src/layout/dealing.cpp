#include "layout/dealing.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace moebius {

PerRank dealt_samples(int rows, int ranks) {
  PerRank samples{};
  for (int rank = 0; rank < ranks; ++rank) {
    samples[rank] = ceil_div(std::max(rows - rank, 0), ranks);
  }
  return samples;
}

std::optional<StepPlan> deal_samples(const StepPlan& plan, const Capacity& capacity) {
  if (plan.tp_layers < capacity.layers ||
      std::ranges::any_of(plan.segments, [](const Segment& segment) { return segment.length > 1; })) {
    return std::nullopt;
  }
  // The largest logits processors go first, which spreads them evenly.
  std::vector<LogitsRow> rows = plan.logits_rows;
  std::ranges::stable_sort(rows, std::greater(), [](const LogitsRow& row) { return row.processors.words(); });
  StepPlan dealt = plan;
  for (int turn = 0; const LogitsRow& row : rows) {
    dealt.segments.at(row.segment).owner = turn++ % capacity.ranks;
  }
  PerRank samples{};
  PerRank words{};
  for (const LogitsRow& row : rows) {
    const int owner = dealt.segments[row.segment].owner;
    words[owner] += row.processors.words();
    if (++samples[owner] > capacity.logits_rows_per_rank || words[owner] > capacity.processor_words_per_rank) {
      return std::nullopt;
    }
  }
  return dealt;
}

}  // namespace moebius
