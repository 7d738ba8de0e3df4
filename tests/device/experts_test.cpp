// The experts.
#include <algorithm>
#include <set>

#include "device/blocks.h"

namespace moebius {
namespace {

class OpsExperts : public DeviceTest {
 protected:
  static void run(const ExpertShape& shape, std::initializer_list<Traffic> routings,
                  std::span<const int> row_counts = kRowCounts) {
    TestExperts experts(shape.dimensions(), shape.width);
    // Far experts leave room between them, so their three arrays can interleave instead of taking thrice the memory.
    const std::size_t array_size = experts.matrix_size() * shape.experts;
    const std::size_t spacing = *routings.begin() == Traffic::kFar ? experts.matrix_size() : array_size;
    Rig rig = make_rig(shape.dimensions(), ((array_size + (2 * spacing)) * sizeof(Bf16)) + kGiB);
    const auto arrays = rig.reserve<Bf16>(array_size + (2 * spacing));
    const auto expert_counter = rig.reserve<std::uint32_t>(1);
    ExpertWeights weights = experts.view(arrays.on(), spacing, shape.experts);
    weights.expert_counter = expert_counter.on();
    std::uint32_t channels_read = 0;
    const RoutedBuffers routed(rig, row_counts.back());
    std::set<int> written = {-1};
    rig.ops().experts(routed.on(0, 0), weights);
    for (const int rows : row_counts) {
      for (const Traffic routing : routings) {
        // On the CPU, checking a term costs about as much as a width of 64 does.
        if (!affordable(3.0 * rows * shape.per_token * (shape.width + 64) * shape.hidden)) {
          continue;
        }
        const Choices choices = experts.choose(rows, routing, (4 * rows) + static_cast<int>(routing));
        for (const int expert : choices.experts) {
          if (written.insert(expert).second) {
            experts.write(expert, arrays, spacing, 0, expert);
          }
        }
        routed.write(experts, choices);
        const Floats actual = read_branch(rig, rig.ops().experts(routed.on(0, rows), weights), rows);
        constexpr std::array kNames = {", uniform", ", skewed", ", sparse", ", far", ", scarce"};
        expect_rows("experts, " + shape.with_rows(rows) + kNames.at(static_cast<int>(routing)), experts.apply(choices),
                    actual, shape.hidden, kRoundedStages);
        std::set<int> used(choices.experts.begin(), choices.experts.end());
        used.erase(-1);
        channels_read += used.size() * shape.width;
        EXPECT_EQ(expert_counter.read()[0], channels_read);
      }
    }
    rig.expect_guards_intact();
  }

  static void run(const ExpertShape& shape) { run(shape, {Traffic::kUniform, Traffic::kSkewed, Traffic::kSparse}); }
};
MOEBIUS_ON_EVERY_BACKEND(OpsExperts);

TEST_P(OpsExperts, Width8) { run({.hidden = 64, .experts = 8, .per_token = 2, .width = 8}); }
TEST_P(OpsExperts, Width24) { run({.hidden = 320, .experts = 40, .per_token = 3, .width = 24}); }
TEST_P(OpsExperts, Width64) { run({.hidden = 128, .experts = 16, .per_token = 1, .width = 64}); }
TEST_P(OpsExperts, Width96) { run({.hidden = on_cpu() ? 128 : 2048, .experts = 128, .per_token = 8, .width = 96}); }
TEST_P(OpsExperts, Width192) { run({.hidden = 4096, .experts = on_cpu() ? 8 : 128, .per_token = 8, .width = 192}); }
TEST_P(OpsExperts, Width768) {
  run({.hidden = on_cpu() ? 192 : 2048, .experts = on_cpu() ? 8 : 64, .per_token = 8, .width = 768});
}

TEST_P(OpsExperts, TenOf512) { run({.hidden = on_cpu() ? 64 : 512, .experts = 512, .per_token = 10, .width = 64}); }
TEST_P(OpsExperts, Width14336) { run({.hidden = on_cpu() ? 64 : 1024, .experts = 2, .per_token = 2, .width = 14336}); }

// Tiles are sized by the tokens that experts can expect. On Hopper, two blocks share each of these.
TEST_P(OpsExperts, LargeTilesHoweverFewTokensCome) {
  for (const int width : {192, 256}) {
    run({.hidden = on_cpu() ? 64 : 1024, .experts = 64, .per_token = 8, .width = width},
        {Traffic::kUniform, Traffic::kScarce}, std::array{1400, 2500});
  }
  run({.hidden = 64, .experts = 2, .per_token = 2}, {Traffic::kScarce}, std::array{170, 171, 172, 173, 174, 175, 1650});
}

// Ranks that share a card hold up each other's warps at random, which brings out races between a kernel's roles.
TEST_P(OpsExperts, SameBitsOnEveryRankOfABusyCard) {
  const int rows = on_cpu() ? 48 : kRowCounts.back();
  const int rounds = on_cpu() ? 2 : 4000;
  for (const int width : {192, 256}) {
    Dimensions dimensions = ExpertShape{.hidden = 512, .experts = 64, .per_token = 8, .width = width}.dimensions();
    dimensions.ranks = 8;
    Rig rig = make_rig(dimensions);
    const TestExperts experts(dimensions, width);
    const std::size_t spacing = experts.matrix_size() * dimensions.experts;
    const auto arrays = rig.reserve<Bf16>(3 * spacing);
    const std::array routed{RoutedBuffers(rig, rows), RoutedBuffers(rig, rows)};  // or a lost tile would not show
    TestHidden hidden(rig, rows);
    hidden.reset(1);
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      for (int expert = 0; expert < dimensions.experts; ++expert) {
        experts.write(expert, arrays, spacing, rank, expert);
      }
      routed[0].write(experts, experts.choose(rows, Traffic::kUniform, 1), rank);
      routed[1].write(experts, experts.choose(rows, Traffic::kSparse, 2), rank);
    }
    on_every_rank(rig.backend(), [&](int rank) {
      const ExpertWeights weights = experts.view(arrays.on(rank), spacing, dimensions.experts);
      for (int round = 0; round < rounds; ++round) {
        const Branch branch = rig.ops(rank).experts(routed.at(round % 2).on(rank, rows), weights);
        rig.ops(rank).add_norm(hidden.step(branch, rank, rows));
      }
      rig.device(rank).wait();
    });
    hidden.expect_same_on_all_ranks();
  }
}

TEST_P(OpsExperts, BeyondElement2To31) {
  run({.hidden = 4096, .experts = kMaxExperts, .per_token = 1, .width = 1152}, {Traffic::kFar}, std::array{3, 48, 700});
}

}  // namespace
}  // namespace moebius
