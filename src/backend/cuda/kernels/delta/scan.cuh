// A block's way through one head's tiles. Each warp keeps two rows of squares of S' in its accumulators, so everything
// in delta.h is computed transposed: one product's result is the next one's left operand, and warps share only inputs.
#pragma once

#include <cstddef>

#include "backend/cuda/kernels/delta/tiles.cuh"

namespace moebius::cuda::delta {

inline constexpr int kWarpSquares = 2;
inline constexpr int kScanThreads = kSquares / kWarpSquares * 32;
inline constexpr int kScanStages = 4;

inline constexpr int kTokenVectors = sizeof(DeltaToken) / 16;

// A stage is a tile of each Part, and then the tile's DeltaTokens.
inline constexpr int kPartBytes = kPageTokens * kDeltaHeadSize * 2;
inline constexpr int kTokensOffset = (kGate + 1) * kPartBytes;
inline constexpr int kScanStageBytes = kTokensOffset + (kPageTokens * sizeof(DeltaToken));
static_assert(kScanStageBytes % 128 == 0);

using WarpSquares = Floats[kWarpSquares];

// Eight threads copy a token, each one vector in either half of a head.
__device__ inline int copied_token() { return threadIdx.x / 8; }
__device__ inline int copied_vector(int half) { return (threadIdx.x % 8) + (half * 8); }
static_assert(kScanThreads == 8 * kPageTokens);

template <bool kOutputs>
class Scanner {
 public:
  // Without `values`, they count as zeros.
  __device__ Scanner(const DeltaRule& rule, const TiledChunk& chunk, int head, Range tiles, bool values = true)
      : rule_(rule),
        chunk_(chunk),
        tiles_(tiles),
        has_values_(values),
        queries_(queries_of(rule, head) + (copied_vector(0) * 8)),
        values_(outputs_of(rule, head) + (copied_vector(0) * 8)),
        gates_(projected(rule, kGate, head) + (copied_vector(0) * 8)),
        tokens_(reinterpret_cast<const uint4*>(row_of(rule.buffers.tokens, head, rule.batch.rows)) + copied_vector(0)) {
#pragma unroll 1
    for (int i = 0; i < kScanStages - 1; ++i) {
      fetch(tiles.first + i);
    }
  }

  // Calls visit(row, column, square) for the warp's part of the matrix.
  template <typename Visit>
  __device__ void for_each_square(Visit visit) {
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
#pragma unroll
      for (int i = 0; i < kWarpSquares; ++i) {
        visit((warp_index() * kWarpSquares) + i, column, matrix_[column][i]);
      }
    }
  }

  __device__ SharedAddress stage_of(int tile) const {
    return shared_base() + (static_cast<unsigned>(tile) % kScanStages * kScanStageBytes);
  }

  // A barrier, after which the next tile is there and nobody reads what another thread copied of the one before.
  __device__ static void await_tile() {
    await_copies<kScanStages - 2>();
    __syncthreads();
  }

  // For after await_tile(): takes the matrix through the tile, and gives its outputs, with a column for each token.
  // Returns the state that its last row writes.
  __device__ int advance(int tile, WarpSquares& outputs) {
    fetch(tile + kScanStages - 1);
    const SharedAddress stage = stage_of(tile);
    const int lane = lane_index();
    // Read plainly, a square of tokens is then its transpose as a right operand; read transposed, as a left one.
    const SharedAddress across = stage + tile_offset<kPageTokens>((lane % 8) + (lane / 16 * 8), lane / 8 % 2);
    const SharedAddress down = stage + tile_offset<kPageTokens>(lane % 16, lane / 16);
    const auto square_at = [&](SharedAddress first, int part, int column) {
      return tile_step<kPageTokens>(first, 0, 2 * column) + (part * kPartBytes);
    };
    const auto* tokens = shared_pointer<const DeltaToken>(stage + kTokensOffset);
    const DeltaToken& last = tokens[min(chunk_.last_row() - chunk_.row_at(tile, 0), kPageTokens - 1)];
    const float decay = last.decay_before;

    WarpSquares recalled;
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
      const uint4 keys = load_matrices(square_at(across, kKey, column));
      const uint4 queries = kOutputs ? load_matrices(square_at(across, kQuery, column)) : uint4{};
#pragma unroll
      for (int i = 0; i < kWarpSquares; ++i) {
        const uint4 rounded = matrix_[column][i].packed();
        matrix_[column][i] = scaled(matrix_[column][i], decay);
        multiply(recalled[i], rounded, keys);
        if constexpr (kOutputs) {
          multiply(outputs[i], rounded, queries);
        }
      }
    }

    Floats before;
    Floats after;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      before.at[i] = tokens[square_column(i)].decay_before;
      after.at[i] = tokens[square_column(i)].decay_after;
    }
    const SharedAddress columns = stage + kTokensOffset + (lane % 16 * sizeof(DeltaToken)) + (lane / 16 * 16);
    const uint4 solution = load_matrices_transposed(columns + offsetof(DeltaToken, solution));
    const uint4 attention = kOutputs ? load_matrices_transposed(columns + offsetof(DeltaToken, attention)) : uint4{};
    uint4 written[kWarpSquares];
#pragma unroll
    for (int i = 0; i < kWarpSquares; ++i) {
      Floats errors =
          Floats::of(load_matrices_transposed(square_at(across, kValue, (warp_index() * kWarpSquares) + i)));
      errors.add(recalled[i].times(before, 1.0F), -1.0F);
      Floats corrections;
      multiply(corrections, errors.packed(), solution);
      written[i] = corrections.times(after, 1.0F).packed();
      if constexpr (kOutputs) {
        outputs[i] = outputs[i].times(before, 1.0F);
        multiply(outputs[i], corrections.packed(), attention);
      }
    }

#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
      const uint4 keys = load_matrices_transposed(square_at(down, kKey, column));
#pragma unroll
      for (int i = 0; i < kWarpSquares; ++i) {
        multiply(matrix_[column][i], written[i], keys);
      }
    }
    return last.written_state;
  }

 private:
  // Tokens outside the chunk are all zeros, and so change nothing.
  __device__ void fetch(int tile) const {
    if (tile < tiles_.end()) {
      const int row = chunk_.row_at(tile, copied_token());
      const bool inside = chunk_.has(row);
      const SharedAddress stage = stage_of(tile);
      const SharedAddress target = stage + tile_offset<kPageTokens>(copied_token(), copied_vector(0));
      const auto copy = [&](int part, const Bf16* source, bool read) {
        copy_async(target + (part * kPartBytes), source, read);
        copy_async(tile_step<kPageTokens>(target, 0, 8) + (part * kPartBytes), source + (kDeltaHeadSize / 2), read);
      };
      const Bf16* query = row_of(queries_, row, rule_.key_heads * 2 * kDeltaHeadSize);
      copy(kKey, query + kDeltaHeadSize, inside);
      copy(kValue, row_of(values_, row, rule_.value_heads * kDeltaHeadSize), inside && has_values_);
      if constexpr (kOutputs) {
        copy(kQuery, query, inside);
        copy(kGate, row_of(gates_, row, rule_.stride), inside);
      }
      if (copied_vector(0) < kTokenVectors) {
        copy_async(stage + kTokensOffset + (((copied_token() * kTokenVectors) + copied_vector(0)) * 16),
                   row_of(tokens_, row, kTokenVectors), inside);
      }
    }
    commit_copies();
  }

  const DeltaRule& rule_;
  TiledChunk chunk_;
  Range tiles_;
  bool has_values_;
  // The thread's first vector in the first row.
  const Bf16* queries_;
  const Bf16* values_;
  const Bf16* gates_;
  const uint4* tokens_;
  WarpSquares matrix_[kSquares];
};

}  // namespace moebius::cuda::delta
