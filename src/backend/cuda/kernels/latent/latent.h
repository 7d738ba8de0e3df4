// Latent attention between its projections, in either of two forms, and the indexer that makes it sparse.
//
// The absorbed form multiplies each query by its head's key weights, attends to the latents themselves, and multiplies
// the result by the value weights. The expanded form makes every token's keys and values first, which pays only when
// many rows share them: it then takes less than half of the arithmetic.
#pragma once

#include <array>
#include <cstdint>

#include "backend/cuda/queue.h"
#include "backend/cuda_memory/latent_buffers.h"
#include "device/mixer_operands.h"

namespace moebius::cuda::latent {

struct Layer {
  Mixer mixer;
  const Bf16* queries = nullptr;  // [rows][query_stride], as projected
  int query_stride = 0;
  Bf16* outputs = nullptr;  // [rows][output_width]
  Matrix latent_up;
  const float* rope_frequencies = nullptr;
  float scale_log2 = 1.0F;  // makes scores exponents of 2
  // Positions, which unlike pages are the same in both layouts. A row that sees all of its tokens has none.
  std::int32_t* chosen_tokens = nullptr;
  KvLayer kv;
  LatentBlock block;
  Batch batch;

  [[nodiscard]] constexpr int plain_size() const { return mixer.head_size - kLatentRopeSize; }
  [[nodiscard]] constexpr int up_rows() const { return plain_size() + mixer.value_size; }  // of a head
};

// Consecutive rows, and the chunks that they are parts of. Decode rows have none.
struct Run {
  Range rows;
  Range chunks;
};

// A row of `projected` is the latent and the turning key, the indexer's key if there is one, and then what the queries
// are made from, if they take two steps.
struct NewTokens {
  const Bf16* projected = nullptr;
  int stride = 0;
  Norm latent_norm;
  Norm index_norm;
  const Bf16* index_bias = nullptr;
  Norm query_norm;
  Bf16* query_inputs = nullptr;  // [rows][query_rank]
};

// Norms, RoPE and the write to the cache, for all rows.
void cache_tokens(Queue& queue, const Layer& layer, const NewTokens& tokens);

// The absorbed form's three stages, whose buffers start at the run's first row. They must follow each other directly.
// The second uses the cache and its buffers without waiting, so the first releases it only after its own wait, unless
// it `follows_gemm` and so knows that those are ready.
void absorb_queries(Queue& queue, const Layer& layer, Range rows, Bf16* absorbed, bool follows_gemm);
void attend_absorbed(Queue& queue, const Layer& layer, const Run& run, const AbsorbedBuffers& buffers);
void project_values(Queue& queue, const Layer& layer, Range rows, const Bf16* attended);

inline constexpr int kExpandedTileRows = 128;

// Some tokens of a request, and those rows of its chunk that see any of them.
struct Segment {
  Range rows;
  Range tokens;
  int first_line = 0;  // of its tokens, in ExpandedBuffers
  int first_tile = 0;  // of its rows
};

// As much as is expanded at once. A row's segments come in order, and in different passes.
struct Pass {
  std::array<Segment, 32> segments;
  int count = 0;
  int lines = 0;
  int tiles = 0;
};

// The expanded form, short of the GEMM between these two. Few sizes of head have it.
bool can_expand(const Mixer& mixer);
void gather_tokens(Queue& queue, const Layer& layer, const Pass& pass, const ExpandedBuffers& buffers);
void attend_expanded(Queue& queue, const Layer& layer, const Pass& pass, Range heads, const ExpandedBuffers& buffers);

// The indexer's two stages, for those rows that have more tokens than they may choose. `stride` is a number of whole
// pages that holds any row's scores. The first must follow a GEMM that followed cache_tokens.
void score_tokens(Queue& queue, const Layer& layer, const Run& run, const IndexBuffers& buffers, int stride,
                  int weight_terms);
void choose_tokens(Queue& queue, const Layer& layer, Range rows, const IndexBuffers& buffers, int stride);

void select_indices(Queue& queue, const std::int32_t* from, const std::int32_t* rows, int count, int width,
                    std::int32_t* to);

}  // namespace moebius::cuda::latent
