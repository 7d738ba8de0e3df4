// The portable GEMM: one tile a block, through a ring of asynchronous copies.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/mma.cuh"

namespace moebius::cuda::portable {

inline constexpr int kThreads = 256;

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

  static constexpr int kTokenBytes = kTokens * kDepth * 2;  // of a stage, whose weights follow
  static constexpr int kSumStride = kRows + 4;  // of the sums, [depth warp][token][row], that reuse the ring

  static_assert(kDepth % 64 == 0 && kDepth / kDepthWarps % 32 == 0);
};

// A thread's share of the copies into tiles of kLines lines by kVectors vectors: one vector of every few lines.
template <int kLines, int kVectors>
struct Share {
  static constexpr int kCount = ceil_div(kLines * kVectors, kThreads);
  __device__ static int vector() { return threadIdx.x % kVectors; }
  __device__ static int line(int i) { return (threadIdx.x / kVectors) + (i * (kThreads / kVectors)); }
  __device__ static SharedAddress offset(int i) { return tile_offset<kLines>(line(i), vector()); }
};

// Gate-up's tile has gate above and up below.
template <GemmKind kKind, typename T>
__device__ StackedRow row_of_line(const Gemm& gemm, int first_feature, int line) {
  constexpr int kOwnLines = kKind == GemmKind::kGateUp ? T::kRows / 2 : T::kRows;
  return kKind == GemmKind::kLinear ? find_feature(gemm, first_feature + line)
                                    : StackedRow{line / kOwnLines, first_feature + (line % kOwnLines)};
}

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
        copy_async(stage + Mine::offset(i), sources_[i] + k, k < depth_);
      }
    }
  }

 private:
  const Bf16* sources_[Mine::kCount];
  int depth_;
};

template <typename T, typename Weights>
class WarpProduct {
  static constexpr int kRowBlocks = T::kRows / T::kRowWarps / 16;
  static constexpr int kTokenBlocks = T::kTokens / T::kTokenWarps / 8;
  static constexpr int kWarpDepth = T::kDepth / T::kDepthWarps;

 public:
  __device__ explicit WarpProduct(const Weights& weights) {
    if constexpr (Weights::kHasLastFactors) {
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) {
        last_factors_[i] = weights.last_factor_of(first_row_ + (i * 8) + (lane_index() / 4));
      }
    }
  }

  __device__ void accumulate(SharedAddress stage, int tokens) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kWarpDepth; step += 32) {
      const int k = (part_ * kWarpDepth) + step;
      decltype(Weights::read(0, 0, 0)) weights[kRowBlocks];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        weights[m] = Weights::read(stage + T::kTokenBytes, first_row_ + (m * 16), k);
      }
#pragma unroll
      for (int n = 0; n < kTokenBlocks; ++n) {
        const int token = first_token_ + (n * 8);
        if (token < tokens) {
          const uint4 inputs = load_matrices(stage + tile_offset<T::kTokens>(token + (lane % 8), (k / 8) + (lane / 8)));
#pragma unroll
          for (int m = 0; m < kRowBlocks; ++m) {
            Weights::multiply(sums_[m][n], weights[m], inputs);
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
          sums[(((part_ * T::kTokens) + token) * T::kSumStride) + row] =
              sums_[m][n][i] * (Weights::kHasLastFactors ? last_factors_[(2 * m) + (i / 2)] : 1.0F);
        }
      }
    }
  }

 private:
  const int first_row_ = warp_index() % T::kRowWarps * kRowBlocks * 16;
  const int first_token_ = warp_index() / T::kRowWarps % T::kTokenWarps * kTokenBlocks * 8;
  const int part_ = warp_index() / (T::kRowWarps * T::kTokenWarps);
  float sums_[kRowBlocks][kTokenBlocks][4] = {};
  float last_factors_[2 * kRowBlocks];
};

template <GemmKind kKind, typename T>
constexpr int kTileFeatures = kKind == GemmKind::kGateUp ? T::kRows / 2 : T::kRows;

// What an output row needs, fetched before the main loop so that nothing waits for it after.
struct Destination {
  int row;
  float scale;
};

template <GemmKind kKind, typename T>
__device__ void write_outputs(const Gemm& gemm, const float* sums, const Destination* destinations,
                              const TokenTile& tile, int first_feature, int split) {
  constexpr int kVectors = kTileFeatures<kKind, T> / 8;
  const auto total = [&](int token, int vector) {
    Floats sum;
#pragma unroll
    for (int part = 0; part < T::kDepthWarps; ++part) {
      sum.add(Floats::load(sums + (((part * T::kTokens) + token) * T::kSumStride), vector));
    }
    return sum;
  };
  for (int i = threadIdx.x; i < tile.count * kVectors; i += kThreads) {
    const int token = i / kVectors;
    const int vector = i % kVectors;
    if (first_feature + (vector * 8) >= gemm.features) {
      continue;
    }
    Floats value = total(token, vector);
    if constexpr (kKind == GemmKind::kGateUp) {
      Floats up = total(token, kVectors + vector);
      if (!gemm.gating.is_plain()) {
        const GateAdjuster adjuster(gemm, tile.expert);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          adjuster.adjust(value.at[j], up.at[j], adjuster.biases(first_feature + (vector * 8) + j));
        }
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        value.at[j] = swiglu(value.at[j], up.at[j]);
      }
    }
    Floats scaled;
    scaled.add(value, destinations[token].scale);
    const int row = (destinations[token].row * gemm.splits) + split;
    if (kKind == GemmKind::kLinear && gemm.float_outputs != nullptr) {
      scaled.store(row_of(gemm.float_outputs, row, gemm.output_stride) + first_feature, vector);
    } else {
      store_vector(row_of(gemm.outputs, row, gemm.output_stride) + first_feature, vector, scaled.packed());
    }
  }
}

template <typename T, typename Weights>
inline constexpr int kStageBytes = T::kTokenBytes + Weights::kBytes;

template <GemmKind kKind, typename T, typename Weights>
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
  const auto stage_of = [&](int step) { return ring + (step % T::kStages * kStageBytes<T, Weights>); };
  constexpr int kEarlyStages = kKind == GemmKind::kGateUp ? 1 : T::kStages;
  const Weights weights(gemm, tile.expert, first_feature);
  for (int step = 0; step < min(kEarlyStages, steps.count); ++step) {
    weights.load(stage_of(step) + T::kTokenBytes, steps.first + step);
  }
  WarpProduct<T, Weights> product(weights);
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
        weights.load(stage_of(step) + T::kTokenBytes, steps.first + step);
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
  write_outputs<kKind, T>(gemm, sums, destinations, tile, first_feature, blockIdx.z);
}

template <GemmKind kKind, typename T, typename Weights>
void run(Queue& queue, const Gemm& gemm, int max_tiles) {
  constexpr int kBytes =
      std::max(T::kStages * kStageBytes<T, Weights>, T::kDepthWarps * T::kTokens * T::kSumStride * 4) + kSharedSlack;
  static_assert(kBytes + (T::kTokens * sizeof(Destination)) <= 99 * 1024, "the least that an Ampere card has");
  const int feature_tiles = ceil_div(gemm.features, kTileFeatures<kKind, T>);
  const dim3 grid = kKind == GemmKind::kLinear ? dim3(ceil_div(gemm.rows, T::kTokens), feature_tiles, gemm.splits)
                                               : dim3(feature_tiles, max_tiles);
  launch<gemm_kernel<kKind, T, Weights>>(queue, {grid, kThreads, kBytes}, gemm);
}

}  // namespace moebius::cuda::portable
