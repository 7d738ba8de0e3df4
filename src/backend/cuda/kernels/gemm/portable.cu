// The portable GEMM: one tile a block, through a ring of asynchronous copies.
#include <algorithm>

#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/mma.cuh"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;

// Warps divide the tile's rows, its tokens, and what is left of them its depth.
template <int kRows_, int kTokens_, int kDepth_, int kRowWarps_, int kTokenWarps_, int kStages_>
struct Tile {
  static constexpr int kRows = kRows_;
  static constexpr int kTokens = kTokens_;
  static constexpr int kDepth = kDepth_;
  static constexpr int kRowWarps = kRowWarps_;
  static constexpr int kTokenWarps = kTokenWarps_;
  static constexpr int kStages = kStages_;
  static constexpr int kDepthWarps = kThreads / 32 / kRowWarps / kTokenWarps;

  static constexpr int kWeightBytes = kRows * kDepth * 2;
  static constexpr int kStageBytes = kWeightBytes + (kTokens * kDepth * 2);
  static constexpr int kSumStride = kRows + 4;  // of the sums, [depth warp][token][row], that reuse the ring

  static_assert(kDepth % 64 == 0 && kDepth / kDepthWarps % 32 == 0);
  static_assert(kDepthWarps * kTokens * kSumStride * 4 <= kStages * kStageBytes);
  static_assert(kStages * kStageBytes + kSharedSlack <= 99 * 1024, "the least that an Ampere card has");
};

// A thread's share of the copies into tiles of kLines lines by kVectors vectors: one vector of every few lines.
template <int kLines, int kVectors>
struct Share {
  static constexpr int kCount = ceil_div(kLines * kVectors, kThreads);
  __device__ static int vector() { return threadIdx.x % kVectors; }
  __device__ static int line(int i) { return (threadIdx.x / kVectors) + (i * (kThreads / kVectors)); }
  __device__ static SharedAddress offset(int i) { return tile_offset<kLines>(line(i), vector()); }
};

template <GemmKind kKind, typename T>
class WeightLoader {
  static constexpr bool kTransposed = kKind == GemmKind::kDown;
  using Mine = std::conditional_t<kTransposed, Share<T::kDepth, T::kRows / 8>, Share<T::kRows, T::kDepth / 8>>;

 public:
  // Rows past the matrix's end repeat its last; their outputs are dropped.
  __device__ WeightLoader(const Gemm& gemm, int expert, int first_feature) : depth_(gemm.depth) {
#pragma unroll
    for (int i = 0; i < Mine::kCount; ++i) {
      const int line = Mine::line(i);
      if constexpr (kTransposed) {
        const Matrix& matrix = gemm.weights[0];
        sources_[i] = row_of(matrix.data, (expert * matrix.rows) + line, matrix.stride) +
                      min(first_feature + (Mine::vector() * 8), gemm.features - 8);
        stride_ = matrix.stride;
      } else {
        constexpr int kHalf = T::kRows / 2;  // gate above, up below
        const StackedRow at = kKind == GemmKind::kLinear ? find_feature(gemm, first_feature + line)
                                                         : StackedRow{line / kHalf, first_feature + (line % kHalf)};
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

 private:
  const Bf16* sources_[Mine::kCount];
  int depth_;
  int stride_ = 1;
};

// Lines past the tile's last token are left as they are: a token's garbage reaches only its own outputs.
template <GemmKind kKind, typename T>
class TokenLoader {
  using Mine = Share<T::kTokens, T::kDepth / 8>;

 public:
  __device__ TokenLoader(const Gemm& gemm, const TokenTile& tile) : depth_(gemm.depth) {
#pragma unroll
    for (int i = 0; i < Mine::kCount; ++i) {
      sources_[i] = nullptr;
      if (Mine::line(i) < tile.count) {
        const int row = input_row<kKind>(gemm, output_row<kKind>(gemm, tile, Mine::line(i)));
        sources_[i] = row_of(gemm.inputs, row, gemm.depth);
      }
    }
  }

  __device__ void load(SharedAddress stage, int step) const {
    const int k = (step * T::kDepth) + (Mine::vector() * 8);
#pragma unroll
    for (int i = 0; i < Mine::kCount; ++i) {
      if (sources_[i] != nullptr) {
        copy_async(stage + T::kWeightBytes + Mine::offset(i), sources_[i] + k, k < depth_);
      }
    }
  }

 private:
  const Bf16* sources_[Mine::kCount];
  int depth_;
};

template <GemmKind kKind, typename T>
class WarpProduct {
  static constexpr int kRowBlocks = T::kRows / T::kRowWarps / 16;
  static constexpr int kTokenBlocks = T::kTokens / T::kTokenWarps / 8;
  static constexpr int kWarpDepth = T::kDepth / T::kDepthWarps;

 public:
  __device__ void accumulate(SharedAddress stage, int tokens) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kWarpDepth; step += 32) {
      const int k = (part_ * kWarpDepth) + step;
      uint4 weights[kRowBlocks][2];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        weights[m][0] = load_weights(stage, first_row_ + (m * 16), k);
        weights[m][1] = load_weights(stage, first_row_ + (m * 16), k + 16);
      }
#pragma unroll
      for (int n = 0; n < kTokenBlocks; ++n) {
        const int token = first_token_ + (n * 8);
        if (token < tokens) {
          const uint4 inputs = load_matrices(stage + T::kWeightBytes +
                                             tile_offset<T::kTokens>(token + (lane % 8), (k / 8) + (lane / 8)));
#pragma unroll
          for (int m = 0; m < kRowBlocks; ++m) {
            mma(sums_[m][n], weights[m][0], inputs.x, inputs.y);
            mma(sums_[m][n], weights[m][1], inputs.z, inputs.w);
          }
        }
      }
    }
  }

  __device__ void store(float* sums) const {
    const int lane = lane_index();
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int n = 0; n < kTokenBlocks; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int token = first_token_ + (n * 8) + (lane % 4 * 2) + (i % 2);
          const int row = first_row_ + (m * 16) + (lane / 4) + (i / 2 * 8);
          sums[(((part_ * T::kTokens) + token) * T::kSumStride) + row] = sums_[m][n][i];
        }
      }
    }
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

  const int first_row_ = warp_index() % T::kRowWarps * kRowBlocks * 16;
  const int first_token_ = warp_index() / T::kRowWarps % T::kTokenWarps * kTokenBlocks * 8;
  const int part_ = warp_index() / (T::kRowWarps * T::kTokenWarps);
  float sums_[kRowBlocks][kTokenBlocks][4] = {};
};

template <GemmKind kKind, typename T>
constexpr int kTileFeatures = kKind == GemmKind::kGateUp ? T::kRows / 2 : T::kRows;

// What an output row needs, fetched before the main loop so that nothing waits for it after.
struct Destination {
  int row;
  float scale;
};

template <GemmKind kKind, typename T>
__device__ void write_outputs(const Gemm& gemm, const float* sums, const Destination* destinations, int tokens,
                              int first_feature, int split) {
  constexpr int kVectors = kTileFeatures<kKind, T> / 8;
  const auto total = [&](int token, int vector) {
    Floats sum;
#pragma unroll
    for (int part = 0; part < T::kDepthWarps; ++part) {
      sum.add(Floats::load(sums + (((part * T::kTokens) + token) * T::kSumStride), vector));
    }
    return sum;
  };
  for (int i = threadIdx.x; i < tokens * kVectors; i += kThreads) {
    const int token = i / kVectors;
    const int vector = i % kVectors;
    if (first_feature + (vector * 8) >= gemm.features) {
      continue;
    }
    Floats value = total(token, vector);
    if constexpr (kKind == GemmKind::kGateUp) {
      const Floats up = total(token, kVectors + vector);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        value.at[j] = swiglu(value.at[j], up.at[j]);
      }
    }
    Floats scaled;
    scaled.add(value, destinations[token].scale);
    const int row = (destinations[token].row * gemm.splits) + split;
    if (kKind == GemmKind::kLinear && gemm.float_outputs != nullptr) {
      scaled.store(row_of(gemm.float_outputs, row, gemm.features) + first_feature, vector);
    } else {
      store_vector(row_of(gemm.outputs, row, gemm.features) + first_feature, vector, scaled.packed());
    }
  }
}

template <GemmKind kKind, typename T>
__global__ __launch_bounds__(kThreads) void gemm_kernel(const __grid_constant__ Gemm gemm) {
  __shared__ Destination destinations[T::kTokens];
  // Blocks that run together share a linear's weights, or an expert's tokens.
  constexpr bool kLinear = kKind == GemmKind::kLinear;
  const int tile_index = kLinear ? blockIdx.x : blockIdx.y;
  const int first_feature = (kLinear ? blockIdx.y : blockIdx.x) * kTileFeatures<kKind, T>;
  const Range steps = steps_of_split(gemm.depth, gemm.splits, blockIdx.z, T::kDepth);

  // The groups come from the kernel before gate-up, and are complete when gate-up releases down.
  if constexpr (kKind == GemmKind::kGateUp) {
    await_inputs();
    release_next_kernel();
  }
  keep_count<kKind>(gemm);
  const TokenTile tile = token_tile<kKind>(gemm, tile_index, T::kTokens);
  if (!kLinear && tile_index >= gemm.groups.totals->tiles) {
    if (blockIdx.x + blockIdx.y == 0) {
      await_inputs();
    }
    return;
  }

  const SharedAddress ring = shared_base();
  const auto stage_of = [&](int step) { return ring + (step % T::kStages * T::kStageBytes); };
  constexpr int kEarlyStages = kKind == GemmKind::kGateUp ? 1 : T::kStages;
  const WeightLoader<kKind, T> weights(gemm, tile.expert, first_feature);
  for (int step = 0; step < min(kEarlyStages, steps.count); ++step) {
    weights.load(stage_of(step), steps.first + step);
  }
  const TokenLoader<kKind, T> tokens(gemm, tile);
  const int row = threadIdx.x < tile.count ? output_row<kKind>(gemm, tile, threadIdx.x) : 0;
  if constexpr (kKind != GemmKind::kGateUp) {
    await_inputs();
    release_next_kernel();
  }

  const auto fill = [&](int step) {
    if (step < steps.count) {
      tokens.load(stage_of(step), steps.first + step);
      if (step >= kEarlyStages) {
        weights.load(stage_of(step), steps.first + step);
      }
    }
    commit_copies();
  };
  for (int step = 0; step < T::kStages; ++step) {
    fill(step);
  }
  if (threadIdx.x < tile.count) {
    destinations[threadIdx.x] = {row, kKind == GemmKind::kGateUp ? gemm.routing_weights[row] : gemm.scale};
  }

  WarpProduct<kKind, T> product;
  for (int step = 0; step < steps.count; ++step) {
    await_copies<T::kStages - 1>();
    __syncthreads();
    product.accumulate(stage_of(step), tile.count);
    __syncthreads();
    fill(step + T::kStages);
  }

  float* sums = shared_pointer<float>(ring);
  product.store(sums);
  __syncthreads();
  write_outputs<kKind, T>(gemm, sums, destinations, tile.count, first_feature, blockIdx.z);
}

template <GemmKind kKind, typename T>
void run(Queue& queue, const Gemm& gemm, int max_tiles) {
  const int feature_tiles = ceil_div(gemm.features, kTileFeatures<kKind, T>);
  const dim3 grid = kKind == GemmKind::kLinear ? dim3(ceil_div(gemm.rows, T::kTokens), feature_tiles, gemm.splits)
                                               : dim3(feature_tiles, max_tiles);
  launch<gemm_kernel<kKind, T>>(queue, {grid, kThreads, (T::kStages * T::kStageBytes) + kSharedSlack}, gemm);
}

template <GemmKind kKind>
void run(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  using Small = std::conditional_t<kKind == GemmKind::kDown, Tile<128, 32, 64, 8, 1, 3>, Tile<64, 32, 128, 4, 1, 3>>;
  return tile_tokens == Small::kTokens ? run<kKind, Small>(queue, gemm, max_tiles)
                                       : run<kKind, Tile<128, 128, 64, 2, 4, 3>>(queue, gemm, max_tiles);
}

}  // namespace

void gemm_mma(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  switch (gemm.kind) {
    case GemmKind::kLinear:
      return run<GemmKind::kLinear>(queue, gemm, tile_tokens, max_tiles);
    case GemmKind::kGateUp:
      return run<GemmKind::kGateUp>(queue, gemm, tile_tokens, max_tiles);
    case GemmKind::kDown:
      return run<GemmKind::kDown>(queue, gemm, tile_tokens, max_tiles);
  }
}

}  // namespace moebius::cuda
