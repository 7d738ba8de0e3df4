#include "backend/cuda_memory/delta_buffers.h"

#include <algorithm>

namespace moebius::cuda {

DeltaBuffers allocate_delta(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors) {
  const auto most = [&](int Mixer::* heads) {
    return dimensions.most([&](const Mixer& mixer) { return mixer.kind == Mixer::Kind::kDelta ? mixer.*heads : 0; });
  };
  const int heads = most(&Mixer::query_heads);
  const int key_columns = 2 * most(&Mixer::kv_heads) * kDeltaHeadSize;
  const int value_columns = heads * kDeltaHeadSize;
  const int columns = round_up(key_columns + (2 * (value_columns + round_up(heads, 8))), 64);
  const int rows = std::max(dimensions.max_tp_rows, dimensions.max_ep_rows);
  // Chunks are cut only to fill the card.
  const int summaries = std::min(multiprocessors * kDeltaBlocksPerMultiprocessor,
                                 heads * std::min(kMaxDeltaSegments, rows / (kShortestDeltaSegment * kPageTokens)));
  return {.projected = allocator.take<Bf16>(rows, columns),
          .projected_columns = columns,
          .queries_keys = allocator.take<Bf16>(rows, key_columns),
          .outputs = allocator.take<Bf16>(rows, value_columns),
          .tokens = allocator.take<DeltaToken>(rows, heads),
          .summaries = allocator.take<std::byte>(summaries, std::size_t{2} * kDeltaMatrixBytes),
          .summary_count = summaries};
}

}  // namespace moebius::cuda
