// The gated delta rule, from its projections to the inputs of the output projection.
//
// A decode row takes one kernel. A chunk goes by tiles, which are its parts of pages, so that a snapshot always falls
// at a tile's end. If a tile's tokens are the rows of Q, K and V, and D[i][j] is the decay after token j through i:
//
//   T = D * (inverse(I + beta * strictly lower part of K K') * beta),   A = D * lower part of Q K'
//   U = T (V - decay_before * K S),   outputs = decay_before * Q S + A U,   S = decay * S + K' (decay_after * U)
//
// The first line does not need the state S, so all tiles are prepared at once. A block then scans one head's tiles in
// order. No decay is ever divided by, and S stays in FP32: only the copy that Q and K read is rounded to BF16.
//
// If that would leave the card idle, long chunks are cut into segments. A segment turns S' into S' * map + sum, so each
// is first summarised by those two matrices, and a short pass over them finds the state that each starts from.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/queue.h"
#include "backend/cuda_memory/delta_buffers.h"
#include "device/mixer_operands.h"

namespace moebius::cuda {

// Everything counts only the rank's own heads.
struct DeltaRule {
  DeltaBuffers buffers;
  int stride = 0;  // of buffers.projected, whose rows start with the queries, keys, values and gates
  int beta_column = 0;
  int decay_column = 0;
  int key_heads = 0;
  int value_heads = 0;
  float scale = 1.0F;
  std::array<const Bf16*, 3> taps{};  // of queries, keys and values
  const float* decay_rates = nullptr;
  const float* decay_biases = nullptr;
  Norm norm;
  std::byte* states = nullptr;
  Batch batch;
};

constexpr int delta_tiles(int first_position, int rows) {
  return ceil_div((first_position % kPageTokens) + rows, kPageTokens);
}

struct DeltaSegment {
  std::int32_t chunk = 0;
  std::int32_t first_tile = 0;
  std::int32_t tiles = 0;
  bool last = false;  // of its chunk
};

// The segments, in order, of the chunks that have more than `most_tiles`.
struct DeltaCuts {
  int most_tiles = 0;
  int count = 0;
  std::array<DeltaSegment, kMaxDeltaSegments> segments;
};

DeltaCuts cut_delta_chunks(const DeltaRule& rule, int multiprocessors);

// All of the above, for decode rows and chunks. It must follow a GEMM, or what writes no state.
void apply_delta_rule(Queue& queue, const DeltaRule& rule);

// Its kernels, in order.
void decode_delta(Queue& queue, const DeltaRule& rule);
void prepare_delta_tiles(Queue& queue, const DeltaRule& rule);
void summarise_delta_segments(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts);
void chain_delta_segments(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts);
void scan_delta_tiles(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts);

}  // namespace moebius::cuda
