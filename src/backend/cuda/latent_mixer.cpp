// Latent attention as a sequence of kernels.
#include <algorithm>
#include <numbers>
#include <utility>

#include "backend/cuda/kernels/exact/mixers.h"
#include "backend/cuda/latent_plan.h"
#include "backend/cuda/mixers.h"
#include "device/exact.h"

namespace moebius::cuda {
namespace latent {
namespace {

// Makes the queries and caches the new tokens. Only the last matrix of a GEMM may have any number of rows.
void project(const Linears& linears, const Bf16* inputs, const LatentWeights& weights, Layer& layer) {
  const LatentBuffers& buffers = linears.memory().workspace.latent;
  const Mixer& mixer = weights.mixer;
  const int rows = layer.batch.rows;
  const bool indexes = mixer.indexer.heads > 0;
  const Matrix& last = mixer.query_rank > 0 ? weights.query_down : weights.query;
  const int stride = kAbsorbedSize + (indexes ? kIndexSize : 0) + last.rows;
  Bf16* projected = buffers.projected.data();
  linears.run({.weights = {weights.latent_down, indexes ? weights.indexer.key : last, indexes ? last : Matrix{}},
               .inputs = inputs,
               .rows = rows,
               .outputs = projected},
              linears.all_terms());
  cache_tokens(linears.queue(), layer,
               {.projected = projected,
                .stride = stride,
                .latent_norm = weights.latent_norm,
                .index_norm = weights.indexer.key_norm,
                .index_bias = weights.indexer.key_bias,
                .query_norm = weights.query_norm,
                .query_inputs = buffers.query_inputs});
  if (mixer.query_rank == 0) {
    layer.queries = projected + kAbsorbedSize;
    layer.query_stride = stride;
    return;
  }
  // By the time that this writes, nothing needs the first products.
  linears.run({.weights = {weights.query}, .inputs = buffers.query_inputs, .rows = rows, .outputs = projected},
              linears.all_terms());
  layer.queries = projected;
  layer.query_stride = mixer.query_width();
}

// Every TP rank must choose the same tokens. So nothing here depends on the rank's heads, not even a GEMM's tiles.
void choose(const Linears& linears, const Bf16* inputs, const IndexerWeights& weights, const Layer& layer,
            const Plan& plan, const Run& run) {
  const RankMemory& memory = linears.memory();
  const IndexBuffers& buffers = memory.workspace.latent.index;
  const bool is_known = run.chunks.count > 0 && layer.batch.host_chunks != nullptr;
  const int context = is_known ? plan.longest_context(run) : memory.dimensions.max_context;
  if (context <= layer.mixer.indexer.tokens) {
    return;
  }
  check(context <= memory.dimensions.max_context, "a row's scores fit the workspace");
  const int stride = round_up(context, kPageTokens);
  for (const Run& part : plan.cut(run, std::min(buffers.rows, static_cast<int>(buffers.score_count / stride)))) {
    const std::ptrdiff_t first = part.rows.first;
    // So few features would leave the depth to a few blocks, unless it is cut.
    const int terms = linears.run_split({.weights = {weights.weights},
                                         .inputs = inputs + (first * memory.dimensions.hidden),
                                         .rows = part.rows.count,
                                         .outputs = buffers.weights},
                                        {}, kMostWeightTerms);
    linears.run({.weights = {weights.query},
                 .inputs = memory.workspace.latent.query_inputs + (first * layer.mixer.query_rank),
                 .rows = part.rows.count,
                 .outputs = buffers.queries},
                linears.all_terms());
    score_tokens(linears.queue(), layer, part, buffers, stride, terms);
    choose_tokens(linears.queue(), layer, part.rows, buffers, stride);
  }
}

void run_absorbed(Queue& queue, const RankMemory& memory, const Layer& layer, const Plan& plan) {
  const AbsorbedBuffers& buffers = memory.workspace.latent.absorbed;
  // Only the attention kernel for many heads takes so long to start that it gains by starting sooner.
  bool follows_gemm = layer.mixer.query_rank > 0 && layer.mixer.indexer.heads == 0 && layer.mixer.query_heads > 16;
  for (const Run& run : plan.absorbed()) {
    for (const Run& part : plan.cut(run, buffers.lines / layer.mixer.query_heads)) {
      absorb_queries(queue, layer, part.rows, buffers.queries, std::exchange(follows_gemm, false));
      if (memory.dimensions.exact) {
        exact::attend_absorbed(queue, layer, part.rows, buffers, exact::partials_of(memory));
      } else {
        attend_absorbed(queue, layer, part, buffers);
      }
      project_values(queue, layer, part.rows, buffers.attended);
    }
  }
}

void run_expanded(const Linears& linears, const Layer& layer, const Plan& plan, const ExpandedBuffers& buffers) {
  const int all_heads = layer.mixer.query_heads;
  const int most_heads = buffers.row_lines / std::max(layer.batch.rows - layer.batch.decode_rows, 1);
  const int each = ceil_div(all_heads, ceil_div(all_heads, most_heads));
  const std::vector<Pass> passes = plan.expanded(std::min(buffers.tokens, buffers.token_lines / each));
  for (int first = 0; first < all_heads; first += each) {
    const Range heads{first, std::min(each, all_heads - first)};
    Matrix weights = layer.latent_up;
    weights.data += std::ptrdiff_t{first} * layer.up_rows() * weights.stride;
    weights.rows = heads.count * layer.up_rows();
    for (const Pass& pass : passes) {
      if (first == 0 || passes.size() > 1) {
        gather_tokens(linears.queue(), layer, pass, buffers);
      }
      linears.run({.weights = {weights}, .inputs = buffers.latents, .rows = pass.lines, .outputs = buffers.heads}, {});
      attend_expanded(linears.queue(), layer, pass, heads, buffers);
    }
  }
}

}  // namespace
}  // namespace latent

Branch run_latent_attention(const Linears& linears, const Bf16* inputs, const LatentWeights& weights, const KvLayer& kv,
                            const Batch& batch) {
  const Mixer& mixer = weights.mixer;
  const IndexerWeights& indexer = weights.indexer;
  const LatentBuffers& buffers = linears.memory().workspace.latent;
  linears.memory().check_own({inputs,
                              weights.query_down.start(),
                              weights.query_norm.weight,
                              weights.query.start(),
                              weights.latent_down.start(),
                              weights.latent_norm.weight,
                              weights.latent_up.data,
                              weights.output.start(),
                              weights.rope_frequencies,
                              indexer.query.start(),
                              indexer.key.start(),
                              indexer.key_norm.weight,
                              indexer.key_bias,
                              indexer.weights.start(),
                              weights.chosen_tokens,
                              kv.pages,
                              kv.page_table,
                              batch.positions,
                              batch.slots,
                              batch.chunks});
  linears.check_rows(batch.rows);
  check(std::max(batch.rows, 1) * mixer.query_heads <= buffers.lines, "the step's heads fit the workspace");
  check(mixer.head_size % 32 == 0 && mixer.value_size % 32 == 0, "heads are whole tiles of the products");
  check(mixer.indexer.heads == 0 || mixer.query_rank > 0, "an indexer's queries take two steps");

  latent::Layer layer{.mixer = mixer,
                      .outputs = buffers.outputs,
                      .latent_up = weights.latent_up,
                      .rope_frequencies = weights.rope_frequencies,
                      .scale_log2 = mixer.scale * std::numbers::log2e_v<float>,
                      .chosen_tokens = weights.chosen_tokens,
                      .kv = kv,
                      .block = LatentBlock(kv.format, mixer.indexer.heads > 0),
                      .batch = batch};
  latent::project(linears, inputs, weights, layer);
  const latent::Plan plan(mixer, batch, linears.queue().multiprocessors(), !linears.memory().dimensions.exact);
  if (mixer.indexer.heads > 0) {
    for (const latent::Run& run : plan.absorbed()) {
      latent::choose(linears, inputs, indexer, layer, plan, run);
    }
  }
  latent::run_absorbed(linears.queue(), linears.memory(), layer, plan);
  latent::run_expanded(linears, layer, plan, buffers.expanded);
  return linears.project_output(all_columns(weights.join, buffers.outputs, batch.rows), batch.rows, weights.output,
                                buffers.projected);
}

}  // namespace moebius::cuda
