// Which GEMM kernel and tile a shape gets.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/queue.h"

namespace moebius::cuda {

struct GemmChoice {
  int consumers = 0;    // of the Hopper kernel; 0 for the portable ones
  int tile_tokens = 0;  // kThinTokens means the thin kernel
  int splits = 1;
  double busy_share = 1.0;  // of the experts, that are likely to have tokens
};

// Such as "wgmma 256x128 / 2": the kernel, weight rows by tokens, and splits.
std::string name(const GemmChoice& choice);

// Every way to run a linear, and the one expected to be fastest.
std::vector<GemmChoice> linear_choices(const Queue& queue, int rows, int features, int depth, int max_splits);
GemmChoice choose_linear(const Queue& queue, int rows, int features, int depth, int max_splits);

// The tile size that both expert GEMMs share, when each expert expects `mean_tokens`.
int expert_tile_tokens(const Queue& queue, double mean_tokens);
GemmChoice choose_experts(const Queue& queue, GemmKind kind, double mean_tokens, int features);

void run_gemm(Queue& queue, const Gemm& gemm, const GemmChoice& choice, int max_tiles = 0);

}  // namespace moebius::cuda
