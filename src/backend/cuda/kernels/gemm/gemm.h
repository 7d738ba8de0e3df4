// The matrix products of a step: outputs = inputs * transpose(weights), for one matrix or for many experts'.
//
// All kernels but the FP8 one put the weights on the tensor cores' wide side and the tokens on the narrow one, so that
// few tokens waste little. All gather the tokens' rows as they load them, so that nothing is ever sorted but indices.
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
  kDown,    // in BF16, a matrix stored as [depth][features]. The pair names both the input and the output row.
};

// What some models do to gate and up before the activation; see ExpertWeights.
struct Gating {
  const Bf16* biases = nullptr;
  int bias_stride = 0;
  float limit = 0.0F;

  [[nodiscard]] constexpr bool is_plain() const { return biases == nullptr && limit == 0.0F; }
};

struct Gemm {
  GemmKind kind = GemmKind::kLinear;
  std::array<Matrix, 3> weights;  // of expert 0, and all in one format
  int features = 0;               // a multiple of 8; outputs past the weights' last row are garbage
  int depth = 0;                  // a multiple of 8, or of kBand if the weights are quantized

  const Bf16* inputs = nullptr;  // [][depth], or for gemm_fp8 rows of FP8 with the weights' runs
  int rows = 0;                  // tokens

  Bf16* outputs = nullptr;         // [][splits][output_stride]
  int output_stride = 0;           // 0 stands for the features
  int output_run = 0;              // if not 0, gemm_fp8's gate-up writes rows of FP8 with such runs
  float* float_outputs = nullptr;  // in place of `outputs`, and scaled
  float scale = 1.0F;
  int splits = 1;  // the depth is cut into this many parts, whose products the caller adds

  // If an earlier GEMM has waited for a linear's inputs, and nothing since uses its outputs' memory. It may then run
  // beside the kernels in between. Not for gemm_fp8.
  bool early = false;

  unsigned* counter = nullptr;  // for the Hopper kernel's blocks to agree through; zero between kernels

  int experts = 1;
  int experts_per_token = 1;
  const float* routing_weights = nullptr;  // [pair]
  Groups groups;
  std::uint32_t* expert_counter = nullptr;  // ExpertWeights::counter, which kDown keeps
  Gating gating;
};

// Any card, tiles of kThinTokens. For experts, `tiles` is a guess at those in gemm.groups, at most the bound.
void gemm_thin(Queue& queue, const Gemm& gemm, int tiles);

// The same for quantized weights. A block has 32 weight rows, or a linear's only 16 unless `tall`. A tall linear's
// tiles may also have twice the tokens.
void gemm_stream(Queue& queue, const Gemm& gemm, int tile_tokens, bool tall, int tiles);

// Any card, tiles of 32 or 128 tokens.
// For experts, `max_tiles` bounds the tiles in gemm.groups, which must be no larger than the block's.
void gemm_portable(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles);
void gemm_portable_packed(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles);

// Hopper only. A block's tile is 128 * consumers weight rows by up to `tile_tokens` tokens. With quantized weights it
// has two consumers and no cluster, and rounds each scaled INT4 or FP8 weight to BF16.
inline constexpr int kWgmmaTokens = 160;   // the most for one block. Experts' tiles may have twice that, for two.
inline constexpr int kPackedTokens = 128;  // the most with quantized weights, which leave fewer registers for sums
void gemm_hopper(Queue& queue, const Gemm& gemm, int consumers, int tile_tokens, int max_tiles);
void gemm_hopper_packed(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles);

// A BF16 copy of a quantized matrix, with each weight rounded once. Later kernels may fetch it early, as any weights.
Matrix widen_matrix(Queue& queue, const Matrix& matrix, Bf16* outputs);

// Hopper only. A block's tile is 256 weight rows by up to `tile_tokens` tokens, which it takes 64 at a time.
inline constexpr int kFp8Tokens = 128;
void gemm_fp8(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles);

// Makes its inputs, which fp8_row_bytes describes.
struct NarrowRows {
  const Bf16* inputs = nullptr;
  int rows = 0;
  int columns = 0;
  int run = 0;
  Bf16* outputs = nullptr;
  bool early = false;  // if an earlier GEMM has waited for the inputs, and nothing since uses the outputs' memory
};
void narrow_rows(Queue& queue, const NarrowRows& narrowing);

}  // namespace moebius::cuda
