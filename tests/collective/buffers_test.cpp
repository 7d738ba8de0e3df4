// The exchanges themselves are held to every transport's standard in tests/device, as the cases named *_collective.
#include "collective/buffers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace moebius {
namespace {

// Either layout may be absent.
Dimensions random_dimensions(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  return {.ranks = up_to(16),
          .hidden = 64 * up_to(8),
          .experts_per_token = up_to(9) - 1,
          .vocabulary_shard = 64 * up_to(100),
          .max_tp_rows = seed % 3 == 0 ? 0 : up_to(600),
          .max_ep_rows = seed % 3 == 1 ? 0 : up_to(100),
          .max_samples = up_to(64)};
}

template <typename T>
std::ptrdiff_t room(const T* array, const void* next) {
  return (static_cast<const std::byte*>(next) - reinterpret_cast<const std::byte*>(array)) / std::ptrdiff_t{sizeof(T)};
}

TEST(CollectiveBuffers, EachArrayHoldsTheLargestSwap) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Dimensions dimensions = random_dimensions(seed);
    std::vector<std::byte> memory(CollectiveBuffers(dimensions, nullptr).bytes);
    const CollectiveBuffers buffers(dimensions, memory.data());
    ASSERT_EQ(buffers.bytes, memory.size());
    EXPECT_EQ(buffers.bytes % 1024, 0);
    EXPECT_GE(buffers.logit_rows, 1);

    const int ranks = dimensions.ranks;
    const int ep_rows = ranks * dimensions.max_ep_rows;
    const int rows = std::max({ep_rows, dimensions.max_tp_rows, ranks * buffers.one_swap_rows});
    const int logits = ranks * buffers.logit_rows * dimensions.vocabulary_shard;  // each as wide as two Bf16
    const int elements = std::max(rows * dimensions.hidden, 2 * logits);
    EXPECT_GE(room(buffers.leaving, buffers.arriving), elements);
    EXPECT_GE(room(buffers.arriving, buffers.tokens), elements);
    EXPECT_GE(room(buffers.tokens, buffers.experts), ep_rows);
    EXPECT_GE(room(buffers.experts, buffers.weights), ep_rows * dimensions.experts_per_token);
    EXPECT_GE(room(buffers.weights, buffers.chosen), ep_rows * dimensions.experts_per_token);
    EXPECT_GE(room(buffers.chosen, buffers.greetings), ranks * dimensions.max_samples);
    EXPECT_GE(room(buffers.greetings, memory.data() + memory.size()), ranks);
  }
}

TEST(CollectiveBuffers, TwoRanksAlwaysReduceInOneSwapAndMoreOnlyForFewRows) {
  const auto one_swap_rows = [](int ranks) {
    return CollectiveBuffers({.ranks = ranks, .hidden = 4096, .vocabulary_shard = 64, .max_tp_rows = 8192}, nullptr)
        .one_swap_rows;
  };
  EXPECT_EQ(one_swap_rows(2), 8192);
  EXPECT_EQ(one_swap_rows(4), 21);  // 512 KiB to three peers, at 8 KiB a row
  EXPECT_EQ(one_swap_rows(8), 9);
}

}  // namespace
}  // namespace moebius
