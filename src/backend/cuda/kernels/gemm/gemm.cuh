// How the GEMM kernels read a Gemm.
#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/gemm/gemm.h"

namespace moebius::cuda {

// Calls visit(kind) with the kind as a constant.
template <typename Visit>
void with_kind(GemmKind kind, Visit visit) {
  switch (kind) {
    case GemmKind::kLinear:
      return visit(std::integral_constant<GemmKind, GemmKind::kLinear>());
    case GemmKind::kGateUp:
      return visit(std::integral_constant<GemmKind, GemmKind::kGateUp>());
    case GemmKind::kDown:
      return visit(std::integral_constant<GemmKind, GemmKind::kDown>());
  }
}

template <GemmKind kKind>
__device__ TokenTile token_tile(const Gemm& gemm, int index, int tile_tokens) {
  if constexpr (kKind == GemmKind::kLinear) {
    return {0, index * tile_tokens, min(tile_tokens, gemm.rows - (index * tile_tokens))};
  } else {
    return gemm.groups.tiles[index];
  }
}

template <GemmKind kKind>
__device__ int output_row(const Gemm& gemm, const TokenTile& tile, int token) {
  return kKind == GemmKind::kLinear ? tile.first + token : gemm.groups.pairs[tile.first + token];
}

template <GemmKind kKind>
__device__ int input_row(const Gemm& gemm, int output_row) {
  return kKind == GemmKind::kGateUp ? output_row / gemm.experts_per_token : output_row;
}

struct StackedRow {
  int matrix;
  int row;
};

// Which of a linear's matrices computes `feature`. Past the end, that is the last one.
__device__ inline StackedRow find_feature(const Gemm& gemm, int feature) {
  const int first = gemm.weights[0].rows;
  const int second = gemm.weights[1].rows;
  if (feature < first || second == 0) {
    return {0, feature};
  }
  return feature < first + second || gemm.weights[2].rows == 0 ? StackedRow{1, feature - first}
                                                               : StackedRow{2, feature - first - second};
}

// The steps of `step_depth` that belong to a split.
__device__ inline Range steps_of_split(int depth, int splits, int split, int step_depth) {
  const int steps = ceil_div(depth, step_depth);
  const int first = steps * split / splits;
  return {first, (steps * (split + 1) / splits) - first};
}

__device__ inline int block_number() { return blockIdx.x + (gridDim.x * (blockIdx.y + (gridDim.y * blockIdx.z))); }

template <GemmKind kKind>
__device__ void await_tokens(const Gemm& gemm) {
  if (kKind != GemmKind::kLinear || !gemm.early) {
    await_inputs();
  }
  release_next_kernel();
}

// For a kernel's end: even an early one must not finish before the one before it.
template <GemmKind kKind>
__device__ void keep_order(const Gemm& gemm) {
  if (kKind == GemmKind::kLinear && gemm.early && block_number() == 0) {
    await_inputs();
  }
}

template <GemmKind kKind>
__device__ void keep_count(const Gemm& gemm) {
  if (kKind == GemmKind::kDown && blockIdx.x + blockIdx.y == 0 && threadIdx.x == blockDim.x - 1 &&
      gemm.expert_counter != nullptr) {
    atomicAdd(gemm.expert_counter, gemm.groups.totals->experts * gemm.depth);
  }
}

__device__ inline float swiglu(float gate, float up) { return __fdividef(gate, 1.0F + __expf(-gate)) * up; }

// Brings an expert's gates and ups to where swiglu() gives Gating's activation, so that all GEMMs need only this one
// extra step: (up + 1) * gate * sigmoid(slope * gate) is swiglu(slope * gate, (up + 1) / slope).
class GateAdjuster {
 public:
  __device__ GateAdjuster(const Gemm& gemm, int expert) : gemm_(gemm), expert_(expert) {}

  // A feature's pair. Past the last they are zeros, so that those activations stay zero and spoil no FP8 scale.
  __device__ std::uint32_t biases(int feature) const { return has_biases(feature) ? *address(feature) : 0; }

  // For the start of a tile: the biases are never still in L2 from the previous step.
  __device__ void prefetch(int feature) const {
    if (has_biases(feature)) {
      prefetch_line(address(feature));
    }
  }

  __device__ void adjust(float& gate, float& up, std::uint32_t biases) const {
    const bool clamps = gemm_.gating.limit != 0.0F;
    const float limit = clamps ? gemm_.gating.limit : INFINITY;
    const float inverse = clamps ? 1.0F / kClampedSlope : 1.0F;
    gate = fminf(gate + low_of(biases), limit) * (clamps ? kClampedSlope : 1.0F);
    up = (fminf(fmaxf(up + high_of(biases), -limit), limit) * inverse) + (clamps ? inverse : 0.0F);
  }

 private:
  __device__ bool has_biases(int feature) const { return gemm_.gating.biases != nullptr && feature < gemm_.features; }
  __device__ const std::uint32_t* address(int feature) const {
    return reinterpret_cast<const std::uint32_t*>(row_of(gemm_.gating.biases, expert_, gemm_.gating.bias_stride)) +
           feature;
  }

  const Gemm& gemm_;
  int expert_;
};

}  // namespace moebius::cuda
