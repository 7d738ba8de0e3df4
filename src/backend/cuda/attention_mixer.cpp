#include <numbers>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/epilogues.h"
#include "backend/cuda/mixers.h"

namespace moebius::cuda {
namespace {

template <typename Input>
void finish_heads(const Linears& linears, const Input* projected, int rows, const AttentionWeights& weights) {
  const AttentionBuffers& buffers = linears.memory().workspace.attention;
  const bool spans = weights.mixer.norms_span_heads;
  const auto part = [&](const Matrix& matrix, const Bf16* bias, const Norm& norm, int first_head, int own_columns) {
    return RowPart{
        matrix.rows, bias, spans ? norm : Norm{}, {spans ? first_head * weights.mixer.head_size : 0, own_columns}};
  };
  const int queries = weights.output.columns;
  const int keys = weights.value.rows;
  finish_rows<Input>(
      linears.queue(),
      {.inputs = projected,
       .input_stride = weights.query.rows + weights.key.rows + keys,
       .outputs = buffers.qkv,
       .output_stride = queries + (2 * keys),
       .rows = rows,
       .parts = {part(weights.query, weights.query_bias, weights.query_norm, weights.first_query_head, queries),
                 part(weights.key, weights.key_bias, weights.key_norm, weights.first_kv_head, keys),
                 part(weights.value, weights.value_bias, {}, 0, keys)}});
}

// Fills AttentionBuffers::qkv with the rank's own heads, short of the norms that take one head at a time.
void project_heads(const Linears& linears, const Bf16* inputs, int rows, const AttentionWeights& weights) {
  const AttentionBuffers& buffers = linears.memory().workspace.attention;
  const bool spans = weights.mixer.norms_span_heads;
  check(!spans || linears.memory().dimensions.most(&Mixer::norms_span_heads) > 0, "all heads fit the workspace");
  linears.run({.weights = {weights.query, weights.key, weights.value},
               .inputs = inputs,
               .rows = rows,
               .outputs = spans ? nullptr : buffers.qkv,
               .float_outputs = spans ? buffers.all_heads : nullptr},
              linears.all_terms());
  if (spans) {
    finish_heads(linears, buffers.all_heads, rows, weights);
  } else if (weights.query_bias != nullptr) {
    finish_heads(linears, buffers.qkv, rows, weights);
  }
}

}  // namespace

Branch run_attention(const Linears& linears, const Bf16* inputs, const AttentionWeights& weights, const KvLayer& kv,
                     const Batch& batch) {
  const AttentionBuffers& buffers = linears.memory().workspace.attention;
  linears.memory().check_own({inputs, weights.query.start(), weights.key.start(), weights.value.start(),
                              weights.output.start(), kv.pages, kv.page_table, kv.given_scales, batch.positions,
                              batch.slots, weights.query_bias, weights.key_bias, weights.value_bias,
                              weights.output_bias});
  linears.check_rows(batch.rows);
  const Attention attention{.qkv = buffers.qkv,
                            .outputs = buffers.attended,
                            .query_heads = weights.output.columns / weights.mixer.head_size,
                            .kv_heads = weights.value.rows / weights.mixer.head_size,
                            .head_size = weights.mixer.head_size,
                            .query_norm = weights.mixer.norms_span_heads ? Norm{} : weights.query_norm,
                            .key_norm = weights.mixer.norms_span_heads ? Norm{} : weights.key_norm,
                            .rope_frequencies = weights.rope_frequencies,
                            .scale_log2 = weights.mixer.scale * std::numbers::log2e_v<float>,
                            .kv = kv,
                            .batch = batch,
                            .counter = linears.memory().workspace.tile_counter,
                            .key_offsets = weights.key_offsets()};
  project_heads(linears, inputs, batch.rows, weights);
  attend(linears.queue(), attention, buffers.partials);
  const std::size_t qkv_width =
      std::size_t{1} * (attention.query_heads + (2 * attention.kv_heads)) * attention.head_size;
  return linears.project_output(attention.outputs, batch.rows, weights.output, {buffers.qkv, batch.rows * qkv_width},
                                weights.output_bias);
}

}  // namespace moebius::cuda
