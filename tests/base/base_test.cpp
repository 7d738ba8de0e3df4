#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "base/bump_allocator.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/random.h"

namespace moebius {
namespace {

TEST(Bf16, EveryValueButNanSurvivesARoundTrip) {
  for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const Bf16 value{static_cast<std::uint16_t>(bits)};
    ASSERT_TRUE(std::isnan(to_float(value)) || to_bf16(to_float(value)) == value) << bits;
  }
}

TEST(Bf16, RoundsToNearestAndTiesToEven) {
  EXPECT_EQ(to_float(to_bf16(257.0F)), 256.0F);
  EXPECT_EQ(to_float(to_bf16(257.1F)), 258.0F);
  EXPECT_EQ(to_float(to_bf16(-259.0F)), -260.0F);
  EXPECT_TRUE(std::isinf(to_float(to_bf16(std::numeric_limits<float>::max()))));
}

TEST(Bf16, ANanStaysOneWhateverItsPayload) {
  for (const std::uint32_t bits : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(to_float(to_bf16(std::bit_cast<float>(bits))))) << bits;
  }
}

TEST(Numbers, RoundUpInTheWidthOfTheValue) {
  EXPECT_EQ(ceil_div(0, 16), 0);
  EXPECT_EQ(ceil_div(16, 16), 1);
  EXPECT_EQ(ceil_div(17, 16), 2);
  EXPECT_EQ(round_up((std::size_t{1} << 40U) + 1, 256), (std::size_t{1} << 40U) + 256);
}

TEST(BumpAllocator, SizesAndPointersAgree) {
  const auto allocate = [](BumpAllocator& allocator) {
    return std::pair{allocator.take<Bf16>(3, 11), allocator.take<float>(1)};
  };
  BumpAllocator sizing(nullptr, 64);
  EXPECT_EQ(allocate(sizing).second, nullptr);
  ASSERT_EQ(sizing.used_bytes(), 192U);

  alignas(64) std::array<std::byte, 192> buffer{};
  BumpAllocator placing(buffer.data(), 64);
  const auto [first, second] = allocate(placing);
  EXPECT_EQ(static_cast<void*>(first), buffer.data());
  EXPECT_EQ(static_cast<void*>(second), &buffer[128]);
}

TEST(Check, NamesTheInvariantAndThePlace) {
  EXPECT_NO_THROW(check(true, "pages are free"));
  EXPECT_THAT([] { check(false, "pages are free"); },
              testing::ThrowsMessage<BrokenInvariant>(testing::ContainsRegex("base_test.cpp:[0-9]+: pages are free")));
}

TEST(Random, NeighbouringSeedsAndIndicesGiveDifferentSeeds) {
  std::set<std::uint64_t> seeds;
  for (int i = 0; i < 100 * 100; ++i) {
    seeds.insert(mix_seed(i / 100, i % 100));
  }
  EXPECT_EQ(seeds.size(), 100U * 100U);
}

TEST(Random, UnitsFillTheOpenIntervalEvenly) {
  constexpr int kSamplesPerBin = 10000;
  std::array<int, 16> bins{};
  for (std::uint32_t index = 0; index < bins.size() * kSamplesPerBin; ++index) {
    const float unit = random_unit(mix_seed(1, 2), index);
    ASSERT_TRUE(unit > 0.0F && unit < 1.0F);
    ++bins[static_cast<std::size_t>(unit * bins.size())];
  }
  for (const int count : bins) {
    EXPECT_NEAR(count, kSamplesPerBin, 4 * std::sqrt(kSamplesPerBin));
  }
}

}  // namespace
}  // namespace moebius
