// Which GEMM kernel and tile a shape gets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/queue.h"

namespace moebius::cuda {

enum class GemmKernel : std::uint8_t { kThin, kPortable, kHopper, kFp8 };

struct GemmChoice {
  GemmKernel kernel = GemmKernel::kThin;
  int tile_tokens = kThinTokens;
  bool tall = false;  // the larger of a kernel's two tiles, in weight rows
  int splits = 1;
  double busy_share = 1.0;    // of the experts, that are likely to have tokens
  bool widens_first = false;  // a linear's quantized weights, to a BF16 copy that the kernel then reads
};

// Such as "hopper 128 tall / 2": the kernel, a tile's tokens, and splits.
std::string name(const GemmChoice& choice);

struct LinearShape {
  int rows = 0;
  int features = 0;
  int depth = 0;
  int max_splits = 1;
  Format format;
  bool may_widen = false;  // if there is room for a BF16 copy of the weights
};

// Every way to run a linear, and the one expected to be fastest.
std::vector<GemmChoice> linear_choices(const Queue& queue, const LinearShape& shape);
GemmChoice choose_linear(const Queue& queue, const LinearShape& shape);

// Both expert GEMMs work through the same tiles.
struct ExpertChoice {
  int tile_tokens = kThinTokens;
  int granule = 16;  // the tokens that a kernel takes at a time
  GemmChoice gate_up;
  GemmChoice down;
};

// For experts that each expect `mean_tokens`. It looks only at the weights' shapes and formats.
ExpertChoice choose_experts(const Queue& queue, const ExpertWeights& weights, double mean_tokens);

void run_gemm(Queue& queue, Gemm gemm, const GemmChoice& choice, int max_tiles = 0);

}  // namespace moebius::cuda
