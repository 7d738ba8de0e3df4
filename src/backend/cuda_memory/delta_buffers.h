// What the delta rule keeps in the workspace.
#pragma once

#include <array>
#include <cstdint>

#include "base/bump_allocator.h"
#include "base/cache_blocks.h"
#include "device/dimensions.h"

namespace moebius::cuda {

inline constexpr int kDeltaBlocksPerMultiprocessor = 2;  // of the scan
inline constexpr int kMaxDeltaSegments = 64;
inline constexpr int kShortestDeltaSegment = 4;  // in tiles

// What one head's scan needs of a token, besides its vectors. See kernels/delta/delta.h.
struct alignas(16) DeltaToken {
  std::array<Bf16, kPageTokens> solution;   // its column of T
  std::array<Bf16, kPageTokens> attention;  // its column of A
  float decay_before;                       // from its tile's start through itself
  float decay_after;                        // from there to the tile's end
  std::int32_t written_state;
};

struct DeltaBuffers {
  Bf16* projected = nullptr;  // later, the output projection's FP8 inputs
  int projected_columns = 0;
  Bf16* queries_keys = nullptr;    // [row][key head][query, key][kDeltaHeadSize], convolved and normed
  Bf16* outputs = nullptr;         // [row][value head][kDeltaHeadSize]; before that, a chunk's convolved values
  DeltaToken* tokens = nullptr;    // [value head][row]
  std::byte* summaries = nullptr;  // [segment][value head][2][kDeltaMatrixBytes]
  int summary_count = 0;           // the most segments times heads
};

// For every mixer of this kind in `dimensions`.
DeltaBuffers allocate_delta(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors);

}  // namespace moebius::cuda
