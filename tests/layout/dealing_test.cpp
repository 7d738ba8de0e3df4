#include "layout/dealing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

namespace moebius {
namespace {

constexpr Capacity kFourRanks{.ranks = 4,
                              .layers = 2,
                              .tp_pages = 64,
                              .max_request_tokens = 16,
                              .slots = 32,
                              .logits_rows_per_rank = 8,
                              .processor_words_per_rank = 100,
                              .tp_step_tokens = 32};

// All are one owner's, and each has a mask of so many words.
StepPlan decodes_with_masks(const std::vector<int>& masks) {
  StepPlan plan{.tp_layers = kFourRanks.layers, .processor_words = std::vector<std::uint32_t>(100)};
  for (int row = 0; const int words : masks) {
    plan.segments.push_back({.slot = row});
    plan.logits_rows.push_back({.segment = row++, .processors = {.mask_words = words}});
  }
  return plan;
}

TEST(Dealing, GivesAnyStepTheOwnersThatEveryLargerGraphIsReadyFor) {
  std::mt19937 random(1);
  for (int rows = 1; rows <= kFourRanks.slots; ++rows) {
    std::vector<int> masks(rows);
    std::ranges::generate(masks, [&] { return random() % 12; });
    const StepShape shape =
        shape_of(deal_samples(decodes_with_masks(masks), kFourRanks).value_or(StepPlan{}), kFourRanks);
    EXPECT_EQ(shape.samples, dealt_samples(rows, 4));
    EXPECT_TRUE(std::ranges::equal(shape.samples, dealt_samples(rows + 1, 4), std::less_equal()));
  }
}

TEST(Dealing, SpreadsLargeProcessorsOrLeavesTheStepAlone) {
  EXPECT_TRUE(deal_samples(decodes_with_masks({90, 0, 0, 0, 90, 0, 0, 0, 90}), kFourRanks));
  EXPECT_FALSE(deal_samples(decodes_with_masks({100, 40, 40, 40, 40}), kFourRanks));
}

TEST(Dealing, LeavesOwnersThatHoldPagesOrTakePrompts) {
  StepPlan plan = decodes_with_masks({0, 0});
  plan.tp_layers = 1;
  EXPECT_FALSE(deal_samples(plan, kFourRanks));
  plan.tp_layers = 2;
  plan.segments[1].length = 2;
  EXPECT_FALSE(deal_samples(plan, kFourRanks));
}

}  // namespace
}  // namespace moebius
