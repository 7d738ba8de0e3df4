// The portable GEMM's BF16 weights.
#include "backend/cuda/kernels/exact/gemm.h"
#include "backend/cuda/kernels/gemm/portable.cuh"

namespace moebius::cuda {
namespace {

using portable::Share;
using portable::Tile;
using Large = Tile<128, 128, 64, 2, 4, 3>;

template <GemmKind kKind, typename T>
class Bf16Weights {
  static constexpr bool kTransposed = kKind == GemmKind::kDown;
  using Mine = std::conditional_t<kTransposed, Share<T::kDepth, T::kRows / 8>, Share<T::kRows, T::kDepth / 8>>;

 public:
  static constexpr int kBytes = T::kRows * T::kDepth * 2;
  static constexpr bool kHasLastFactors = false;

  // Rows past the matrix's end repeat its last; their outputs are dropped.
  __device__ Bf16Weights(const Gemm& gemm, int expert, int first_feature) : depth_(gemm.depth) {
#pragma unroll
    for (int i = 0; i < Mine::kCount; ++i) {
      const int line = Mine::line(i);
      if constexpr (kTransposed) {
        const Matrix& matrix = gemm.weights[0];
        sources_[i] = row_of(matrix.data, (expert * matrix.rows) + line, matrix.stride) +
                      min(first_feature + (Mine::vector() * 8), gemm.features - 8);
        stride_ = matrix.stride;
      } else {
        const StackedRow at = portable::row_of_line<kKind, T>(gemm, first_feature, line);
        const Matrix& matrix = gemm.weights[at.matrix];
        sources_[i] = row_of(matrix.data, (expert * matrix.rows) + min(at.row, matrix.rows - 1), matrix.stride) +
                      (Mine::vector() * 8);
      }
    }
  }

  __device__ void load(SharedAddress stage, int step) const {
    const int start = step * T::kDepth;
#pragma unroll
    for (int i = 0; i < Mine::kCount; ++i) {
      const int k = start + (kTransposed ? Mine::line(i) : Mine::vector() * 8);
      copy_async(stage + Mine::offset(i), row_of(sources_[i], start, kTransposed ? stride_ : 1), k < depth_);
    }
  }

  // Sixteen rows of 32 columns.
  __device__ static std::array<uint4, 2> read(SharedAddress stage, int row, int k) {
    return {load_weights(stage, row, k), load_weights(stage, row, k + 16)};
  }
  __device__ static void multiply(float (&sums)[4], const std::array<uint4, 2>& weights, uint4 inputs) {
    mma(sums, weights[0], inputs.x, inputs.y);
    mma(sums, weights[1], inputs.z, inputs.w);
  }

 private:
  __device__ static uint4 load_weights(SharedAddress stage, int row, int k) {
    const int lane = lane_index();
    if constexpr (kKind == GemmKind::kDown) {
      return load_matrices_transposed(
          stage + tile_offset<T::kDepth>(k + (lane / 16 * 8) + (lane % 8), (row / 8) + (lane / 8 % 2)));
    } else {
      return load_matrices(stage + tile_offset<T::kRows>(row + (lane % 16), (k / 8) + (lane / 16)));
    }
  }

  const Bf16* sources_[Mine::kCount];
  int depth_;
  int stride_ = 1;
};

template <GemmKind kKind>
void run(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  using Small = std::conditional_t<kKind == GemmKind::kDown, Tile<128, 32, 64, 8, 1, 3>, Tile<64, 32, 128, 4, 1, 3>>;
  return tile_tokens == Small::kTokens ? portable::run<kKind, Small, Bf16Weights<kKind, Small>>(queue, gemm, max_tiles)
                                       : portable::run<kKind, Large, Bf16Weights<kKind, Large>>(queue, gemm, max_tiles);
}

}  // namespace

void gemm_portable(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  with_kind(gemm.kind, [&](auto kind) { run<kind.value>(queue, gemm, tile_tokens, max_tiles); });
}

void gemm_portable_down_by_rows(Queue& queue, const Gemm& gemm, int max_tiles) {
  portable::run<GemmKind::kDown, Large, Bf16Weights<GemmKind::kLinear, Large>>(queue, gemm, max_tiles);
}

}  // namespace moebius::cuda
