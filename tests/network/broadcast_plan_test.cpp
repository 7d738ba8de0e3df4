// The sizes of a trainer's broadcasts, and that every tensor is whole in the buffer when the plan says so.
#include "network/broadcast_plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "base/error.h"

namespace moebius {
namespace {

using Sizes = std::vector<std::uint64_t>;

Sizes chunk_sizes(const Sizes& tensors, ChunkRule packing) {
  Sizes sizes;
  for (const Reception& reception : plan_broadcasts(tensors, packing, 100).receptions) {
    for (const Extent& broadcast : reception.broadcasts) {
      sizes.push_back(broadcast.bytes);
    }
  }
  return sizes;
}

// Each byte is its tensor's number and its place there. Padding is -1.
std::vector<std::vector<int>> send_chunks(const Sizes& tensors, ChunkRule packing) {
  std::vector<std::vector<int>> chunks(1);
  for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
    for (int at = 0; at < static_cast<int>(tensors[tensor]); ++at) {
      const std::size_t place =
          packing.splits && at == 0 ? (chunks.back().size() + 15) / 16 * 16 : chunks.back().size();
      if (packing.splits ? place == packing.chunk_bytes / 16 * 16 : at == 0 && place > packing.chunk_bytes) {
        chunks.emplace_back();
      } else {
        chunks.back().resize(place, -1);
      }
      chunks.back().push_back((tensor << 16) + at);
    }
  }
  std::erase(chunks, std::vector<int>());
  return chunks;
}

TEST(BroadcastPlan, HasTheSizesOfEachWayToPack) {
  const Sizes tensors{10, 0, 54, 2, 130, 60, 4};
  EXPECT_EQ(chunk_sizes(tensors, kEachTensorAlone), (Sizes{10, 54, 2, 130, 60, 4}));
  EXPECT_EQ(chunk_sizes(tensors, kAllTensorsTogether), (Sizes{260}));
  EXPECT_EQ(chunk_sizes(tensors, {64}), (Sizes{66, 130, 64}));
  EXPECT_EQ(chunk_sizes(tensors, {70, true}), (Sizes{64, 64, 64, 64, 52}));
  EXPECT_EQ(chunk_sizes({50, 1}, {64, true}), (Sizes{50, 1}));
  EXPECT_EQ(chunk_sizes({0, 0}, {64, true}), Sizes());
}

TEST(BroadcastPlan, RefusesTheAbsurd) {
  EXPECT_THROW(chunk_sizes({100}, {15, true}), Error);
  EXPECT_THROW(chunk_sizes({std::uint64_t{1} << 40U}, {16, true}), Error);
  EXPECT_THROW(chunk_sizes({1, ~std::uint64_t{0}}, kAllTensorsTogether), Error);
}

TEST(BroadcastPlan, BringsEveryTensorWholeThroughABoundedBuffer) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Sizes tensors(1 + (random() % 12));
    std::ranges::generate(tensors, [&] { return random() % (random() % 3 == 0 ? 3 : 700); });
    const ChunkRule packing{16 + (random() % 400), seed % 2 == 0};
    const std::uint64_t window = random() % 1000;
    const BroadcastPlan plan = plan_broadcasts(tensors, packing, window);
    ASSERT_LE(plan.buffer_bytes, std::max(window, (std::ranges::max(tensors) * 17 / 16) + packing.chunk_bytes + 256));

    const auto chunks = send_chunks(tensors, packing);
    std::vector<int> buffer(plan.buffer_bytes);
    std::size_t chunk = 0;
    int tensor = 0;
    for (const auto& [carried, broadcasts, offsets] : plan.receptions) {
      ASSERT_LE(carried.bytes, 16 * carried.offset);
      for (std::uint64_t at = 0; at < carried.bytes; ++at) {
        buffer.at(at) = buffer.at(carried.offset + at);
      }
      for (const Extent& broadcast : broadcasts) {
        ASSERT_EQ(broadcast.bytes, chunks.at(chunk).size());
        ASSERT_LE(broadcast.end(), buffer.size());
        std::ranges::copy(chunks[chunk++], &buffer[broadcast.offset]);
      }
      for (const std::uint64_t offset : offsets) {
        for (int at = 0; at < static_cast<int>(tensors.at(tensor)); ++at) {
          ASSERT_EQ(buffer.at(offset + at), (tensor << 16) + at);
        }
        ++tensor;
      }
    }
    ASSERT_EQ(chunk, chunks.size());
    ASSERT_EQ(tensor, std::ssize(tensors));
  }
}

}  // namespace
}  // namespace moebius
