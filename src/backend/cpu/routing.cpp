// Turns a router's logits into each token's experts and their weights.
#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/project.h"
#include "backend/cpu/ranking.h"
#include "backend/cpu/rows.h"
#include "base/error.h"

namespace moebius::cpu {
namespace {

// Ranks the experts of all other groups below anything comparable.
void keep_best_groups(const Routing& routing, std::span<float> merits) {
  const int size = static_cast<int>(merits.size()) / routing.groups;
  std::array<float, kMaxExpertGroups> group_merits{};
  for (int group = 0; group < routing.groups; ++group) {
    std::array<float, 2> best{};
    std::ranges::partial_sort_copy(merits.subspan(group * size, size), best, std::greater());
    group_merits[group] = best[0] + (routing.sigmoid ? best[1] : 0.0F);
  }
  std::array<std::int32_t, kMaxExpertGroups> order{};
  find_likeliest(std::span(group_merits).first(routing.groups), std::span(order).first(routing.groups));
  for (int i = routing.chosen_groups; i < routing.groups; ++i) {
    std::ranges::fill(merits.subspan(order[i] * size, size), -std::numeric_limits<float>::infinity());
  }
}

void choose_experts(const Router& router, std::span<float> logits, std::span<std::int32_t> experts, float* weights) {
  const Routing& routing = router.routing;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    logits[i] = comparable(logits[i] + (router.bias != nullptr ? router.bias[i] : 0.0F));
  }
  std::array<float, kMaxExperts> room;
  const std::span scores(room.data(), logits.size());
  float total = 1.0F;
  if (routing.sigmoid) {
    std::ranges::transform(logits, scores.begin(), sigmoid);
  } else {
    std::ranges::copy(logits, scores.begin());
    total = kernels().exponentiate(scores, kernels().largest(logits), 1.0F);
  }

  // A plain softmax is ranked by its logits, which still differ where it underflows.
  const std::span merits = logits;
  for (std::size_t i = 0; (routing.sigmoid || router.choice_bias != nullptr) && i < merits.size(); ++i) {
    merits[i] = comparable((scores[i] / total) + (router.choice_bias != nullptr ? router.choice_bias[i] : 0.0F));
  }
  if (routing.chosen_groups < routing.groups) {
    keep_best_groups(routing, merits);
  }
  find_likeliest(merits, experts);

  if (routing.renormalize) {
    total = 1e-20F;
    for (const std::int32_t expert : experts) {
      total += scores[expert];
    }
  }
  for (std::size_t i = 0; i < experts.size(); ++i) {
    weights[i] = scores[experts[i]] / total * routing.scale;
  }
}

void count_and_slot(const Slotting& slotting, std::span<std::int32_t> chosen) {
  for (std::int32_t& expert : chosen) {
    if (expert >= 0 && slotting.tokens != nullptr) {
      ++slotting.tokens[expert];
    }
    if (expert >= 0 && slotting.slots != nullptr) {
      expert = slotting.slots[expert];
    }
  }
}

}  // namespace

Routed CpuOps::route(const Bf16* inputs, const Router& router, const Slotting& slotting, const Batch& batch) {
  check(batch.rows <= rank_.workspace.max_rows, "a step has no more rows than the workspace was sized for");
  const int per_row = rank_.dimensions.experts_per_token;
  const Choices choices = rank_.workspace.routed;
  project(rank_, inputs, batch.rows, router.weights, router.weights.rows,
          [&](int row, int /*column*/, std::span<float> logits) {
            const std::span experts(row_of(choices.experts, row, per_row), per_row);
            float* weights = row_of(choices.weights, row, per_row);
            if (batch.positions[row] == kPadding) {
              std::ranges::fill(experts, -1);
              std::fill_n(weights, per_row, 0.0F);
            } else {
              choose_experts(router, logits, experts, weights);
            }
          });
  const std::span chosen(choices.experts, std::size_t{1} * batch.rows * per_row);
  if (router.choices != nullptr) {
    std::ranges::copy(chosen, router.choices);
  }
  count_and_slot(slotting, chosen);
  return {.inputs = inputs, .experts = choices.experts, .weights = choices.weights, .rows = batch.rows};
}

}  // namespace moebius::cpu
