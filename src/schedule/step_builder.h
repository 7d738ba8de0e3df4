// A step's plan while it is being filled, and what is left of its budgets.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "base/limits.h"
#include "layout/capacity.h"
#include "layout/plans.h"
#include "schedule/sequence.h"

namespace moebius {

// A logits row that has room for a mask yet to come.
struct LateRow {
  int row = 0;
  int first_word = 0;
  int mask_words = 0;
};

class StepBuilder {
 public:
  StepBuilder(const Capacity& capacity, int tp_layers, std::size_t expected_segments);

  // How many of the sequence's rows, from `position` on, the budgets of `owner` allow.
  [[nodiscard]] int rows_that_fit(const Sequence& sequence, int owner, int position) const {
    return std::min(rows_allowed(sequence, owner, position), tokens_left(owner));
  }
  [[nodiscard]] int rows_that_fit(const Sequence& running) const {
    return rows_that_fit(running, running.owner, running.cached);
  }
  // The same, if there were tokens enough.
  [[nodiscard]] int rows_allowed(const Sequence& sequence, int owner, int position) const;
  [[nodiscard]] int tokens_left(int owner) const { return std::min(tp_tokens_left_, ep_tokens_left_[owner]); }
  [[nodiscard]] int ep_tokens_left(int owner) const { return ep_tokens_left_[owner]; }
  [[nodiscard]] bool is_full() const;

  // Takes tokens out of the budgets, or gives them back if negative.
  void set_aside(int owner, int tokens) {
    tp_tokens_left_ -= tokens;
    ep_tokens_left_[owner] -= tokens;
  }
  // Of all owners together.
  void limit_tokens(int most) { tp_tokens_left_ = std::min(tp_tokens_left_, most); }
  // Plans the next `rows` of an admitted sequence, and advances it.
  void add(Sequence& sequence, int rows, bool awaits_routed_experts = true);
  // For a decode whose segment and logits row both have this index. Its drafts' logits rows come last.
  [[nodiscard]] int drafts_that_fit(int index) const;
  void add_drafts(int index, int count);
  // Once the plan has all its logits rows.
  void add_listings();

  StepPlan plan;
  std::vector<Sequence*> scored;  // the sequence of each of plan.logits_rows
  std::vector<AwaitedRoutedExperts> awaited_routed_experts;
  std::vector<LateRow> late_rows;

 private:
  void add_processors(Sequence& sequence, LogitsProcessors& processors);

  int rows_ = 0;
  bool has_wishes_ = false;
  int tp_tokens_left_;
  std::array<int, kMaxRanks> ep_tokens_left_{};
  std::array<int, kMaxRanks> logits_rows_left_{};
  std::array<int, kMaxRanks> processor_words_left_{};
};

}  // namespace moebius
