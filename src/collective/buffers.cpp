#include "collective/buffers.h"

#include <algorithm>

#include "base/bump_allocator.h"

namespace moebius {

CollectiveBuffers::CollectiveBuffers(const Dimensions& dimensions, std::byte* base) {
  // Sending every row to every rank takes one swap where summing slices takes two, but ranks / 2 times the bytes. An
  // estimate: a swap's latency is what a link of 200 Gbit/s takes to carry this much.
  constexpr std::size_t kOneSwapBytes = std::size_t{512} << 10U;
  const std::size_t ranks = dimensions.ranks;
  const std::size_t tp_rows = dimensions.max_tp_rows;
  const std::size_t ep_rows = ranks * dimensions.max_ep_rows;
  const std::size_t row_bytes = dimensions.hidden * sizeof(Bf16);
  const std::size_t logit_bytes = ranks * dimensions.vocabulary_shard * sizeof(float);
  one_swap_rows = static_cast<int>(ranks <= 2 ? tp_rows : std::min(tp_rows, kOneSwapBytes / (ranks - 1) / row_bytes));

  const std::size_t rows = std::max({ep_rows, round_up(tp_rows, ranks), ranks * one_swap_rows});
  const std::size_t buffer_bytes = std::max(rows * row_bytes, logit_bytes);
  logit_rows = static_cast<int>(std::min<std::size_t>(buffer_bytes / logit_bytes, std::max(dimensions.max_samples, 1)));

  BumpAllocator allocator(base, 1024);
  leaving = allocator.take<Bf16>(buffer_bytes / sizeof(Bf16));
  arriving = allocator.take<Bf16>(buffer_bytes / sizeof(Bf16));
  tokens = allocator.take<std::int32_t>(ep_rows);
  experts = allocator.take<std::int32_t>(ep_rows, dimensions.experts_per_token);
  weights = allocator.take<float>(ep_rows, dimensions.experts_per_token);
  chosen = allocator.take<TableWrite>(ranks, dimensions.max_samples);
  greetings = allocator.take<std::int32_t>(ranks);
  bytes = allocator.used_bytes();
}

}  // namespace moebius
