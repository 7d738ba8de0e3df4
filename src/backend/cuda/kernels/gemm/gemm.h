// The matrix products of a step: outputs = inputs * transpose(weights), for one matrix or for many experts'.
//
// All kernels put the weights on the tensor cores' wide side and the tokens on the narrow one, so that few tokens
// waste little, and gather the tokens' rows as they load them, so that nothing is ever sorted but indices.
#pragma once

#include <array>
#include <cstdint>

#include "backend/cuda/queue.h"
#include "backend/cuda_memory/scratch.h"
#include "device/operands.h"

namespace moebius::cuda {

enum class GemmKind : std::uint8_t {
  kLinear,  // up to three matrices, one below another; all but the last have a multiple of 64 rows
  kGateUp,  // silu(gate) * up * routing weight. A pair, token * experts_per_token + choice, names the output row.
  kDown,    // a matrix stored as [depth][features]. The pair names both the input and the output row.
};

struct Gemm {
  GemmKind kind = GemmKind::kLinear;
  std::array<Matrix, 3> weights;  // of expert 0; the others follow densely
  int features = 0;               // a multiple of 8; outputs past the weights' last row are garbage
  int depth = 0;                  // a multiple of 8

  const Bf16* inputs = nullptr;  // [][depth]
  int rows = 0;                  // tokens

  Bf16* outputs = nullptr;         // [][splits][features]
  float* float_outputs = nullptr;  // in place of `outputs`, and scaled
  float scale = 1.0F;
  int splits = 1;  // the depth is cut into this many parts, whose products the caller adds

  unsigned* counter = nullptr;  // for the Hopper kernel's blocks to agree through; zero between kernels

  int experts = 1;
  int experts_per_token = 1;
  const float* routing_weights = nullptr;  // [pair]
  Groups groups;
  std::uint32_t* expert_counter = nullptr;  // ExpertWeights::counter, which kDown keeps
};

// Any card, tiles of kThinTokens. For experts, `likely_tiles` is a guess at the tiles in gemm.groups, at most the
// bound.
void gemm_thin(Queue& queue, const Gemm& gemm, int likely_tiles);

// Any card, tiles of 32 or 128 tokens.
// For experts, `max_tiles` bounds the tiles in gemm.groups, which must be no larger than the block's.
void gemm_mma(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles);

// Hopper only. A block's tile is 128 * consumers weight rows by up to `tile_tokens` tokens.
inline constexpr int kWgmmaTokens = 160;  // the most for one block. Experts' tiles may have twice that, for two.
void gemm_wgmma(Queue& queue, const Gemm& gemm, int consumers, int tile_tokens, int max_tiles);

}  // namespace moebius::cuda
