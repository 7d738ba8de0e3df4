#include "bench/roofline.h"

#include <gtest/gtest.h>

#include <limits>

#include "base/packed_matrix.h"
#include "model/tensors.h"

namespace moebius {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

const ModelSpec kQwen30B{.layers = 48,
                         .hidden = 2048,
                         .vocabulary = 151936,
                         .mixers = {{.query_heads = 32, .kv_heads = 4, .head_size = 128, .value_size = 128}},
                         .experts = 128,
                         .experts_per_token = 8,
                         .expert_width = 768};

double bytes(int ranks, Layout layout, const StepWork& work) {
  return roofline_seconds(kQwen30B, ranks, layout, work, {1.0, kUnlimited});
}

TEST(Roofline, OneTokenReadsItsActiveWeightsAndItsContext) {
  EXPECT_NEAR(bytes(1, Layout::kTp, {1, 1, 1023, 8}), 6.18e9, 0.01e9);
}

TEST(Roofline, EpReadsAttentionWeightsOnEveryBusyRank) {
  constexpr double kAttentionAndRouter = 48 * 2.0 * 2048 * (4096 + 1024 + 4096 + 128);
  const StepWork work{3, 1, 100, 20};
  EXPECT_NEAR(bytes(8, Layout::kEp, work) - bytes(1, Layout::kEp, work), 2 * kAttentionAndRouter, 1.0);
}

TEST(Roofline, MlpsCountInPlaceOfExpertsOrBesideThem) {
  ModelSpec mixed = kQwen30B;
  mixed.shared_width = 1000;
  mixed.dense_layers = {0, 1};
  mixed.dense_width = 6144;
  const StepWork work{3, 1, 100, 20};
  constexpr double kMlpsLessRouters = 2.0 * 2048 * ((46 * 3 * 1000) + (2 * 3 * 6144) - (2 * 128));
  EXPECT_NEAR(roofline_seconds(mixed, 8, Layout::kEp, work, {1.0, kUnlimited}) - bytes(8, Layout::kEp, work),
              3 * kMlpsLessRouters, 1.0);
}

TEST(Roofline, TpReadsEveryReplicaOfAKvHead) {
  const auto per_token = [](int ranks) {
    return bytes(ranks, Layout::kTp, {1, 1, 101, 8}) - bytes(ranks, Layout::kTp, {1, 1, 100, 8});
  };
  EXPECT_NEAR(per_token(4), 98304, 1.0);
  EXPECT_NEAR(per_token(8), 2 * 98304, 1.0);
}

TEST(Roofline, AnFp8CacheIsReadWithItsScales) {
  EXPECT_NEAR(
      bytes(1, Layout::kTp, {1, 1, 101, 8, KvFormat::kFp8}) - bytes(1, Layout::kTp, {1, 1, 100, 8, KvFormat::kFp8}),
      48 * 4 * 2 * (128 + 4), 1.0);
}

ModelSpec with_experts_in(const Format& format) {
  ModelSpec model = kQwen30B;
  for (int layer = 0; layer < model.layers; ++layer) {
    for (const Role role : {Role::kGate, Role::kUp, Role::kDown}) {
      set_format(model, role, layer, format);
    }
  }
  return model;
}

constexpr double kActiveExpertWeights = 48.0 * 8 * 3 * 2048 * 768;

TEST(Roofline, QuantizedWeightsAreReadWithTheirScales) {
  const auto bytes_per_expert_weight = [](const Format& format) {
    const StepWork work{1, 1, 100, 8};
    const double all = roofline_seconds(with_experts_in(format), 1, Layout::kTp, work, {1.0, kUnlimited});
    return 2.0 + ((all - bytes(1, Layout::kTp, work)) / kActiveExpertWeights);
  };
  EXPECT_NEAR(bytes_per_expert_weight({Encoding::kMxfp4, 32}), 0.5 + (1.0 / 32), 1e-9);
  EXPECT_NEAR(bytes_per_expert_weight({Encoding::kInt4, 128}), 0.5 + (2.0 / 128), 1e-9);
  // A block's scale is stored once for each band of rows.
  EXPECT_NEAR(bytes_per_expert_weight({Encoding::kFp8Block, 128}), 1.0 + (4.0 / (kBand * 128)), 1e-9);
}

TEST(Roofline, OnlyProductsWithFp8ActivationsTakeHalfTheTime) {
  const auto seconds = [](const Format& format) {
    return roofline_seconds(with_experts_in(format), 1, Layout::kTp, {1, 100, 0, 128},
                            {.read_bytes_per_second = kUnlimited, .flops_per_second = 1.0, .fp8_speedup = 2.0});
  };
  EXPECT_EQ(seconds({Encoding::kFp8Block, 128}), seconds({}));
  EXPECT_NEAR(seconds({}) - seconds({Encoding::kFp8Block, 128, true}), 100 * kActiveExpertWeights, 1.0);
}

TEST(Roofline, PrefillCountsHalfOfAttentionAndOneRowOfLogits) {
  constexpr double kTokens = 8192;
  constexpr double kActive = 2048.0 * (4096 + 1024 + 4096 + 128 + (8 * 3 * 768));
  constexpr double kProducts = (48 * ((kTokens * kActive) + (kTokens * kTokens * 4096))) + (2048.0 * 151936);
  EXPECT_NEAR(roofline_seconds(kQwen30B, 1, Layout::kTp, {1, 8192, 0, 128}, {kUnlimited, 1.0}), 2 * kProducts, 1.0);
}

}  // namespace
}  // namespace moebius
