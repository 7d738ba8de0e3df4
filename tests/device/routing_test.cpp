// Routing.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

#include "device/blocks.h"

namespace moebius {
namespace {

Floats softmax(const Floats& logits) {
  Floats shares(logits.size());
  const float largest = std::ranges::max(logits);
  std::ranges::transform(logits, shares.begin(), [&](float logit) { return std::exp(logit - largest); });
  const float total = std::reduce(shares.begin(), shares.end());
  std::ranges::transform(shares, shares.begin(), [&](float share) { return share / total; });
  return shares;
}

bool are_distinct_experts(std::span<const std::int32_t> experts, int count) {
  const std::set distinct(experts.begin(), experts.end());
  return distinct.size() == experts.size() && *distinct.begin() >= 0 && *distinct.rbegin() < count;
}

class OpsRoute : public DeviceTest {
 protected:
  struct Chosen {
    Indices experts;
    Floats weights;
  };

  static Chosen route(Rig& rig, const std::vector<Bf16>& inputs, const Router& router, const Indices& positions,
                      const Slotting& slotting = {}) {
    const int rows = static_cast<int>(positions.size());
    const Batch batch{
        .rows = rows, .decode_rows = rows, .positions = rig.put(positions).on(), .slots = rig.put(Indices(rows)).on()};
    const Bf16* on_device = rig.put(inputs).on();
    const Routed routed = rig.ops().route(on_device, router, slotting, batch);
    EXPECT_EQ(routed.inputs, on_device);
    EXPECT_EQ(routed.rows, rows);
    const std::size_t count = positions.size() * rig.dimensions().experts_per_token;
    return {download(rig.device(), routed.experts, count), download(rig.device(), routed.weights, count)};
  }

  // Choices are compared by their probabilities, so that a near-tie may fall either way.
  static void expect_choices(const ExpertShape& shape, bool renormalize, const std::vector<Floats>& logits,
                             const Indices& kinds, const Chosen& chosen) {
    Comparison order("probabilities of the experts chosen, against the likeliest", {.of_value = 1e-3F});
    Comparison weights("weights", {.of_value = 1e-3F});
    for (int row = 0; row < std::ssize(kinds); ++row) {
      const auto experts = row_of(chosen.experts, row, shape.per_token);
      ASSERT_TRUE(are_distinct_experts(experts, shape.experts))
          << "row " << row << ": " << testing::PrintToString(experts);
      Floats likeliest = softmax(logits[kinds[row]]);
      Floats picked;
      std::ranges::transform(experts, std::back_inserter(picked), [&](int expert) { return likeliest[expert]; });
      std::ranges::sort(likeliest, std::greater());
      likeliest.resize(shape.per_token);
      order.row(row, likeliest, picked);
      const float total = renormalize ? std::reduce(picked.begin(), picked.end()) : 1.0F;
      std::ranges::transform(picked, picked.begin(), [&](float share) { return share / total; });
      weights.row(row, picked, row_of(chosen.weights, row, shape.per_token));
    }
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsRoute);

TEST_P(OpsRoute, ChoosesTheLikeliest) {
  for (const ExpertShape shape : {ExpertShape{64, 8, 2},
                                  {64, 5, 5},
                                  {320, 40, 1},
                                  {128, 60, 4},
                                  {1024, 32, 8},
                                  {2048, 128, 8},
                                  {4096, 128, 8},
                                  {128, kMaxExperts, kMaxExpertsPerToken}}) {
    Rig rig = make_rig(shape.dimensions());
    const Tensor weights(1, shape.experts, shape.hidden, 2.0F / std::sqrt(static_cast<float>(shape.hidden)));
    const Matrix matrix = weights.put(rig);
    const Inputs inputs(shape.hidden, 1.0);
    const std::vector<Floats> logits = inputs.project(weights);
    bool renormalize = false;
    for (const int rows : kRowCounts) {
      renormalize = !renormalize;
      SCOPED_TRACE(shape.with_rows(rows) + (renormalize ? ", renormalized" : ""));
      const Indices kinds = inputs.sample_kinds(rows, rows);
      expect_choices(shape, renormalize, logits, kinds,
                     route(rig, inputs.bits(kinds), {matrix, {renormalize}}, Indices(rows)));
    }
  }
}

TEST_P(OpsRoute, TiesPaddingAndNans) {
  const ExpertShape shape{.hidden = 128, .experts = 128, .per_token = 4};
  Rig rig = make_rig(shape.dimensions());
  const Router router{Tensor(1, shape.experts, shape.hidden, 0.1F).put(rig)};
  std::vector<Bf16> inputs = Inputs(shape.hidden, 1.0).bits({-1, -1, 0, 0});
  inputs.resize(inputs.size() + shape.hidden);
  const Chosen chosen = route(rig, inputs, router, {kPadding, 3, kPadding, 0, 9});
  const auto experts = [&](int row) {
    const auto span = row_of(chosen.experts, row, shape.per_token);
    return Indices(span.begin(), span.end());
  };
  EXPECT_EQ(experts(0), Indices(4, -1)) << "padding of NaN";
  EXPECT_TRUE(are_distinct_experts(experts(1), shape.experts)) << "NaN chose " << testing::PrintToString(experts(1));
  EXPECT_EQ(experts(2), Indices(4, -1)) << "padding";
  EXPECT_EQ(experts(3), route(rig, Inputs(shape.hidden, 1.0).bits({0}), router, {0}).experts) << "beside NaN";
  EXPECT_EQ(experts(4), (Indices{0, 1, 2, 3})) << "a tie of all";
  EXPECT_TRUE(route(rig, {}, router, {}).experts.empty());
}

TEST_P(OpsRoute, GivesSlotsAndRecordsAndCountsExperts) {
  for (const ExpertShape shape : {ExpertShape{64, 5, 2}, {128, 128, 8}, {128, kMaxExperts, 10}}) {
    Rig rig = make_rig(shape.dimensions());
    const int padded = rig.dimensions().experts;
    const Indices slots = shuffled(padded, 1);
    const auto tokens = rig.put(std::vector<std::uint32_t>(padded));
    std::vector<std::uint32_t> expected_tokens(padded);
    Router router{Tensor(1, shape.experts, shape.hidden, 0.2F).put(rig)};
    const Inputs inputs(shape.hidden, 1.0);
    for (const int rows : {1, 32, 33, 130}) {
      SCOPED_TRACE(shape.with_rows(rows));
      const std::vector<Bf16> bits = inputs.bits(inputs.sample_kinds(rows, rows));
      Indices positions(rows);
      positions[rows / 2] = rows > 1 ? kPadding : 0;
      router.choices = nullptr;
      Chosen expected = route(rig, bits, router, positions);

      router.choices = rig.put(Indices(expected.experts.size())).on();
      const Chosen slotted = route(rig, bits, router, positions, {rig.put(slots).on(), tokens.on()});
      EXPECT_EQ(download(rig.device(), router.choices, expected.experts.size()), expected.experts);
      for (std::int32_t& expert : expected.experts) {
        if (expert >= 0) {
          ++expected_tokens[expert];
          expert = slots[expert];
        }
      }
      EXPECT_EQ(slotted.experts, expected.experts);
      EXPECT_EQ(slotted.weights, expected.weights);
      EXPECT_EQ(download(rig.device(), tokens.on(), padded), expected_tokens);
    }
  }
}

struct RoutingCase {
  int experts = 0;
  int per_token = 0;
  Routing routing;
  bool bias = false;
  bool choice_bias = false;
};

// The best `count` of `ids` by merit, in order, or nothing if FP32's rounding could change them.
std::optional<Indices> clearly_best(Indices ids, const Floats& merits, int count) {
  std::ranges::sort(ids, std::greater(), [&](int id) { return merits[id]; });
  for (int i = 0; i < count && i + 1 < std::ssize(ids); ++i) {
    if (merits[ids[i]] - merits[ids[i + 1]] < 1e-4F * std::abs(merits[ids[i]])) {
      return std::nullopt;
    }
  }
  ids.resize(count);
  return ids;
}

std::optional<Indices> expected_experts(const RoutingCase& shape, const Floats& merits) {
  const int size = shape.experts / shape.routing.groups;
  Floats group_merits;
  for (int group = 0; group < shape.routing.groups; ++group) {
    Floats members(merits.begin() + (group * size), merits.begin() + ((group + 1) * size));
    std::ranges::sort(members, std::greater());
    group_merits.push_back(members[0] + (shape.routing.sigmoid ? members[1] : 0.0F));
  }
  const auto groups = clearly_best(shuffled(shape.routing.groups, 0), group_merits, shape.routing.chosen_groups);
  if (!groups) {
    return std::nullopt;
  }
  Indices allowed = shuffled(shape.experts, 0);
  std::erase_if(allowed, [&](int expert) { return std::ranges::count(*groups, expert / size) == 0; });
  return clearly_best(allowed, merits, shape.per_token);
}

class OpsRouteKinds : public OpsRoute {
 protected:
  static constexpr int kHidden = 64;

  static Rig rig_for(const RoutingCase& shape) {
    return make_rig(ExpertShape{kHidden, shape.experts, shape.per_token}.dimensions());
  }

  static void run(const RoutingCase& shape) {
    Rig rig = rig_for(shape);
    const Routing& routing = shape.routing;
    const Tensor weights(1, shape.experts, kHidden, 0.125F);
    const Floats bias = widen(Tensor(2, 1, shape.experts, shape.bias ? 0.7F : 0.0F).bits());
    // With a sigmoid, it makes every merit negative, so that a zero cannot stand for an expert that is left out.
    Floats choice_bias(shape.experts, shape.choice_bias && routing.sigmoid ? -1.5F : 0.0F);
    add_scaled(shape.choice_bias ? 0.1F : 0.0F, Tensor(3, 1, shape.experts).row(0), choice_bias);
    const Router router{weights.put(rig), routing, shape.bias ? rig.put(bias).on() : nullptr,
                        shape.choice_bias ? rig.put(choice_bias).on() : nullptr};
    const Inputs inputs(kHidden, 1.0);
    int compared = 0;
    for (const int rows : {1, 9, 200}) {
      SCOPED_TRACE(describe({{"rows", rows}, {"experts", shape.experts}, {"groups", routing.groups}}));
      const Indices kinds = inputs.sample_kinds(rows, rows);
      const Chosen chosen = route(rig, inputs.bits(kinds), router, Indices(rows));
      Comparison given("weights", {.of_value = 1e-3F});
      for (int row = 0; row < rows; ++row) {
        Floats scores = weights.apply(inputs.of_kind(kinds[row]));
        add_scaled(1.0F, bias, scores);
        if (routing.sigmoid) {
          std::ranges::transform(scores, scores.begin(), logistic);
        } else {
          scores = softmax(scores);
        }
        Floats merits = scores;
        add_scaled(1.0F, choice_bias, merits);
        const auto experts = row_of(chosen.experts, row, shape.per_token);
        ASSERT_TRUE(are_distinct_experts(experts, shape.experts)) << "row " << row;
        if (const auto expected = expected_experts(shape, merits)) {
          ASSERT_EQ(Indices(experts.begin(), experts.end()), *expected) << "row " << row;
          ++compared;
        }
        Floats picked(shape.per_token);
        std::ranges::transform(experts, picked.begin(), [&](int expert) { return scores[expert]; });
        const float total = routing.renormalize ? std::reduce(picked.begin(), picked.end()) : 1.0F;
        std::ranges::transform(picked, picked.begin(), [&](float score) { return routing.scale * score / total; });
        given.row(row, picked, row_of(chosen.weights, row, shape.per_token));
      }
    }
    EXPECT_GT(compared, 100);
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsRouteKinds);

TEST_P(OpsRouteKinds, Sigmoid) {
  run({40, 4, {.sigmoid = true}});
  run({40, 4, {.renormalize = false, .sigmoid = true}});
}
TEST_P(OpsRouteKinds, Scale) {
  run({64, 6, {.renormalize = false, .scale = 16.0F}});
  run({160, 8, {.sigmoid = true, .scale = 2.5F}});
}
TEST_P(OpsRouteKinds, LogitBias) {
  run({.experts = 128, .per_token = 4, .bias = true});
  run({.experts = 24, .per_token = 3, .routing = {.sigmoid = true}, .bias = true, .choice_bias = true});
}
TEST_P(OpsRouteKinds, ChoiceBias) {
  run({.experts = 384, .per_token = 8, .routing = {.sigmoid = true, .scale = 2.827F}, .choice_bias = true});
  run({.experts = 16, .per_token = 2, .routing = {.renormalize = false}, .choice_bias = true});
}
TEST_P(OpsRouteKinds, GroupsByTheirBestTwo) {
  run({256, 8, {.sigmoid = true, .groups = 8, .chosen_groups = 4}, false, true});
  run({15, 6, {.sigmoid = true, .groups = 5, .chosen_groups = 2}, false, true});
  run({510, 8, {.sigmoid = true, .groups = 17, .chosen_groups = 4}, false, true});
  run({kMaxExperts, 10, {.sigmoid = true, .groups = kMaxExpertGroups, .chosen_groups = 3}});
}
TEST_P(OpsRouteKinds, GroupsByTheirBest) { run({160, 6, {.renormalize = false, .groups = 8, .chosen_groups = 3}}); }

TEST_P(OpsRouteKinds, TiesPaddingAndNans) {
  for (const bool sigmoid : {false, true}) {
    const RoutingCase shape{48, 8, {.sigmoid = sigmoid, .groups = 8, .chosen_groups = 2}};
    Rig rig = rig_for(shape);
    const Router router{Tensor(1, shape.experts, kHidden, 0.1F).put(rig), shape.routing, nullptr,
                        sigmoid ? rig.put(Floats(shape.experts, 0.25F)).on() : nullptr};
    std::vector<Bf16> inputs = Inputs(kHidden, 1.0).bits({-1, -1, 0, 0});
    inputs[2 * kHidden] = to_bf16(INFINITY);
    std::fill(inputs.end() - kHidden, inputs.end(), Bf16{});
    const Indices experts = route(rig, inputs, router, {kPadding, 3, 0, 9}).experts;
    EXPECT_EQ(std::ranges::count(row_of(experts, 0, 8), -1), 8) << "padding";
    EXPECT_TRUE(are_distinct_experts(row_of(experts, 1, 8), shape.experts)) << "NaN";
    EXPECT_TRUE(are_distinct_experts(row_of(experts, 2, 8), shape.experts)) << "infinities";
    EXPECT_EQ(Indices(experts.end() - 8, experts.end()), (Indices{0, 1, 2, 3, 4, 5, 6, 7})) << "a tie of all";
  }
}

}  // namespace
}  // namespace moebius
