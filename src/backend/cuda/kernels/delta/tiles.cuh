// A chunk as tiles, of which the first and the last may hang over its ends, and the summaries of its segments.
#pragma once

#include "backend/cuda/kernels/delta/head.cuh"
#include "backend/cuda/kernels/mma.cuh"

namespace moebius::cuda::delta {

static_assert(kPageTokens == 16, "a tile's tokens are one side of a square");

struct TiledChunk {
  __device__ TiledChunk(const Batch& batch, int index)
      : first_row(batch.chunks[index].first_row),
        rows(batch.chunks[index].rows),
        lead(batch.positions[first_row] % kPageTokens) {}

  __device__ int tiles() const { return rows == 0 ? 0 : delta_tiles(lead, rows); }
  __device__ int row_at(int tile, int token) const { return first_row - lead + (tile * kPageTokens) + token; }
  __device__ int last_row() const { return first_row + rows - 1; }
  __device__ bool has(int row) const { return static_cast<unsigned>(row - first_row) < static_cast<unsigned>(rows); }

  int first_row;
  int rows;
  int lead;  // the first tile's tokens before it
};

// In the first row. The key follows it.
__device__ inline Bf16* queries_of(const DeltaRule& rule, int head) {
  return rule.buffers.queries_keys + (key_head_of(rule, head) * 2 * kDeltaHeadSize);
}

// sums += left * right, for squares. `right` is as load_matrices_transposed gives it when a lane names row lane % 16
// and vector lane / 16.
__device__ inline void multiply(Floats& sums, uint4 left, uint4 right) {
  mma(sums.at, left, right.x, right.y);
  mma(sums.at + 4, left, right.z, right.w);
}

// For a square as a left operand, and its transpose as a right one. It costs moves, so loops should load what they
// need.
__device__ inline uint4 other_side(uint4 square) { return {square.x, square.z, square.y, square.w}; }

// A square in twice the precision of BF16, as the sum of two operands.
struct SplitSquare {
  uint4 high;
  uint4 low;

  __device__ static SplitSquare of(Floats square) {
    const uint4 high = square.packed();
    square.add(Floats::of(high), -1.0F);
    return {high, square.packed()};
  }
};

// A slow head's map is nearly the identity, and in BF16 alone would be wrong in the same way segment after segment.
struct Summary {
  Squares state;                         // the sum, and then the state that the segment starts from
  uint4 map[kSquares][kSquares][2][32];  // SplitSquare's two, as right operands
};
static_assert(sizeof(Summary) == 2 * kDeltaMatrixBytes);

__device__ inline Summary* summary_of(const DeltaRule& rule, int segment, int head) {
  return reinterpret_cast<Summary*>(rule.buffers.summaries) + (segment * rule.value_heads) + head;
}

}  // namespace moebius::cuda::delta
