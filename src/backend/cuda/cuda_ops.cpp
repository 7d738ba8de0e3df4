// Each operation as a sequence of kernels.
#include <algorithm>
#include <numbers>
#include <utility>

#include "backend/cuda/cuda_device.h"
#include "backend/cuda/gemm_rules.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/epilogues.h"
#include "backend/cuda/kernels/memory.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/sampling.h"

namespace moebius::cuda {
namespace {

constexpr int kMaxSplits = 8;

class CudaOps final : public Ops {
 public:
  CudaOps(Queue& queue, const RankMemory& memory)
      : queue_(queue), memory_(memory), dimensions_(memory.dimensions), workspace_(memory.workspace) {}

  Branch attention(const Bf16* inputs, const AttentionWeights& weights, const KvLayer& kv,
                   const Batch& batch) override {
    memory_.check_own({inputs, weights.query.data, weights.key.data, weights.value.data, weights.output.data, kv.pages,
                       kv.page_table, kv.given_scales, batch.positions, batch.slots, weights.query_bias,
                       weights.key_bias, weights.value_bias, weights.output_bias});
    check_rows(batch.rows);
    const Attention attention{.qkv = workspace_.qkv,
                              .outputs = workspace_.attended,
                              .query_heads = weights.output.columns / dimensions_.head_size,
                              .kv_heads = weights.value.rows / dimensions_.head_size,
                              .head_size = dimensions_.head_size,
                              .query_norm = weights.norms_span_heads ? Norm{} : weights.query_norm,
                              .key_norm = weights.norms_span_heads ? Norm{} : weights.key_norm,
                              .rope_frequencies = weights.rope_frequencies,
                              .scale_log2 = weights.scale * std::numbers::log2e_v<float>,
                              .kv = kv,
                              .batch = batch,
                              .counter = workspace_.tile_counter,
                              .key_offsets = weights.key_offsets()};
    project_heads(inputs, batch.rows, weights);
    attend(queue_, attention, workspace_.partials);

    // Few rows leave the output projection too few tiles for the card, so it is cut by depth into terms.
    const int splits = linear(
        {.weights = {weights.output}, .inputs = attention.outputs, .rows = batch.rows, .outputs = workspace_.terms},
        std::min(kMaxSplits, workspace_.term_rows / std::max(batch.rows, 1)));
    if (weights.output_bias != nullptr) {  // to each row's first term
      const int hidden = dimensions_.hidden;
      finish_rows<Bf16>(queue_,
                        {.inputs = workspace_.terms,
                         .input_stride = splits * hidden,
                         .outputs = workspace_.terms,
                         .output_stride = splits * hidden,
                         .rows = batch.rows,
                         .parts = {RowPart{.columns = hidden, .bias = weights.output_bias, .kept = {0, hidden}}}});
    }
    return {.terms = workspace_.terms, .terms_per_row = splits};
  }

  Routed route(const Bf16* inputs, const Router& router, const Batch& batch) override {
    memory_.check_own({inputs, router.weights.data, router.choices, batch.positions});
    check_rows(batch.rows);
    linear(
        {.weights = {router.weights}, .inputs = inputs, .rows = batch.rows, .float_outputs = workspace_.router_logits});
    std::int32_t* choices = router.choices != nullptr ? router.choices : workspace_.choices;
    const Routed routed{inputs, choices, workspace_.routing_weights, batch.rows};
    choose_and_group(queue_,
                     {.logits = workspace_.router_logits,
                      .logit_stride = round_up(router.weights.rows, 8),
                      .experts = router.weights.rows,
                      .renormalize = router.renormalize,
                      .positions = batch.positions,
                      .choices = choices,
                      .weights = workspace_.routing_weights},
                     grouping(routed, dimensions_.experts));
    grouped_ = routed.experts;
    return routed;
  }

  Branch experts(const Routed& routed, const ExpertWeights& weights) override {
    memory_.check_own({routed.inputs, routed.experts, routed.weights, weights.gate.start(), weights.up.start(),
                       weights.down.start()});
    const int k = dimensions_.experts_per_token;
    const int hidden = dimensions_.hidden;
    check(routed.rows * k <= workspace_.term_rows, "the experts' rows fit the workspace");
    const Grouping groups = grouping(routed, weights.count);
    if (std::exchange(grouped_, nullptr) != routed.experts) {
      group(queue_, groups);
    }
    const int max_pairs = routed.rows * std::min(k, weights.count);
    const int max_tiles = std::min({max_pairs, weights.count + (max_pairs / groups.tile_tokens),
                                    weights.count * ceil_div(routed.rows, groups.tile_tokens)});
    const auto run = [&](Gemm gemm) {
      gemm.rows = routed.rows;
      gemm.counter = workspace_.tile_counter;
      gemm.experts = weights.count;
      gemm.experts_per_token = k;
      gemm.routing_weights = routed.weights;
      gemm.groups = workspace_.groups;
      gemm.expert_counter = weights.expert_counter;
      run_gemm(queue_, gemm, choose_experts(queue_, gemm.kind, mean_tokens(routed), gemm.features), max_tiles);
    };
    run({.kind = GemmKind::kGateUp,
         .weights = {weights.gate, weights.up},
         .features = weights.width,
         .depth = hidden,
         .inputs = routed.inputs,
         .outputs = workspace_.activations});
    run({.kind = GemmKind::kDown,
         .weights = {weights.down},
         .features = hidden,
         .depth = weights.width,
         .inputs = workspace_.activations,
         .outputs = workspace_.terms});
    return {.terms = workspace_.terms, .present = routed.experts, .terms_per_row = k};
  }

  // Two linears. As one expert it would save a kernel, but an expert's down projection is not cut by depth, which few
  // rows need, and its tiles do not share weights in L2, which many need.
  Branch mlp(const Bf16* inputs, int rows, const MlpWeights& weights, const Branch& added) override {
    memory_.check_own({inputs, weights.gate.data, weights.up.data, weights.down.data, weights.scale.data, added.terms});
    check_rows(rows);
    const int intermediate = weights.gate.rows;
    const int hidden = dimensions_.hidden;
    const bool scaled = weights.scale.data != nullptr;
    const std::size_t room_per_row = workspace_.mlp_elements / std::max(rows, 1);
    check(room_per_row >= (2U * intermediate) + kMlpScaleColumns, "an MLP's intermediate channels fit the workspace");
    const auto [first, second] = workspace_.mlp_stages;

    // A tile that hangs over the second matrix's end reads the third, so there must be one.
    linear({.weights = {weights.gate, weights.up, scaled ? weights.scale : weights.up},
            .features = (2 * intermediate) + (scaled ? kMlpScaleColumns : 0),
            .inputs = inputs,
            .rows = rows,
            .outputs = first});
    activate(queue_,
             {.products = first, .outputs = second, .rows = rows, .intermediate = intermediate, .scaled = scaled});
    const int splits = linear({.weights = {weights.down}, .inputs = second, .rows = rows, .outputs = first},
                              static_cast<int>(std::min<std::size_t>(kMaxSplits, room_per_row / hidden)));
    const Branch branch{.terms = first, .terms_per_row = splits};
    if (added.terms == nullptr) {
      return branch;
    }
    sum_branches(queue_, added, branch, rows, hidden, second);
    return {.terms = second};
  }

  void add_norm(const AddNorm& step) override {
    memory_.check_own({step.hidden.residual, step.hidden.normed, step.branch.terms, step.norm.weight});
    cuda::add_norm(queue_, step, dimensions_.hidden);
  }

  void select_rows(const Hidden& from, const std::int32_t* rows, const Hidden& to) override {
    memory_.check_own({from.residual, from.normed, rows, to.residual, to.normed});
    cuda::select_rows(queue_, from, rows, to, dimensions_.hidden);
  }

  void logits(const Bf16* inputs, int rows, const Matrix& head, float scale, float* logits) override {
    memory_.check_own({inputs, head.data, logits});
    linear({.weights = {head}, .inputs = inputs, .rows = rows, .float_outputs = logits, .scale = scale});
  }

  void sample(float* logits, const SampleBatch& samples) override {
    memory_.check_own({logits, samples.samples, samples.count, samples.chosen, samples.top, samples.processor_words,
                       samples.last_tokens});
    check(samples.max_count <= dimensions_.max_samples, "the samples fit the workspace");
    cuda::sample(queue_, logits, dimensions_.ranks * dimensions_.vocabulary_shard, dimensions_.vocabulary, samples,
                 workspace_.surveys);
  }

  void write_table(std::int32_t* table, const TableWrite* writes, int count) override {
    memory_.check_own({table, writes});
    cuda::write_table(queue_, table, writes, count);
  }

  void fill(const DummyFill& fill) override {
    memory_.check_own({fill.data, fill.packed.codes.data});
    fill_dummy(queue_, fill);
  }

 private:
  void check_rows(int rows) const {
    check(rows <= std::max(dimensions_.max_tp_rows, dimensions_.max_ep_rows), "the step's rows fit the workspace");
  }

  // Fills Workspace::qkv with the rank's own heads, short of the norms that take one head at a time.
  void project_heads(const Bf16* inputs, int rows, const AttentionWeights& weights) {
    const bool spans = weights.norms_span_heads;
    check(!spans || dimensions_.norms_span_heads, "all heads fit the workspace");
    linear({.weights = {weights.query, weights.key, weights.value},
            .inputs = inputs,
            .rows = rows,
            .outputs = spans ? nullptr : workspace_.qkv,
            .float_outputs = spans ? workspace_.all_heads : nullptr});
    if (spans) {
      finish_heads(workspace_.all_heads, rows, weights);
    } else if (weights.query_bias != nullptr) {
      finish_heads(workspace_.qkv, rows, weights);
    }
  }

  template <typename Input>
  void finish_heads(const Input* projected, int rows, const AttentionWeights& weights) {
    const bool spans = weights.norms_span_heads;
    const auto part = [&](const Matrix& matrix, const Bf16* bias, const Norm& norm, int first_head, int own_columns) {
      return RowPart{
          matrix.rows, bias, spans ? norm : Norm{}, {spans ? first_head * dimensions_.head_size : 0, own_columns}};
    };
    const int queries = weights.output.columns;
    const int keys = weights.value.rows;
    finish_rows<Input>(
        queue_,
        {.inputs = projected,
         .input_stride = weights.query.rows + weights.key.rows + keys,
         .outputs = workspace_.qkv,
         .output_stride = queries + (2 * keys),
         .rows = rows,
         .parts = {part(weights.query, weights.query_bias, weights.query_norm, weights.first_query_head, queries),
                   part(weights.key, weights.key_bias, weights.key_norm, weights.first_kv_head, keys),
                   part(weights.value, weights.value_bias, {}, 0, keys)}});
  }

  // Takes the shape from the weights, unless the features are given, and returns the number of splits chosen.
  int linear(Gemm gemm, int max_splits = 1) {
    if (gemm.features == 0) {
      gemm.features = round_up(gemm.weights[0].rows + gemm.weights[1].rows + gemm.weights[2].rows, 8);
    }
    gemm.depth = gemm.weights[0].columns;
    const GemmChoice choice = choose_linear(queue_, gemm.rows, gemm.features, gemm.depth, max_splits);
    gemm.splits = choice.splits;
    gemm.counter = workspace_.tile_counter;
    run_gemm(queue_, gemm, choice);
    return gemm.splits;
  }

  // The same in both layouts: under EP a rank sees every rank's rows, and has a matching share of the experts.
  [[nodiscard]] double mean_tokens(const Routed& routed) const {
    return 1.0 * routed.rows * dimensions_.experts_per_token / dimensions_.experts;
  }

  [[nodiscard]] Grouping grouping(const Routed& routed, int experts) const {
    return {.choices = routed.experts,
            .rows = routed.rows,
            .experts_per_token = dimensions_.experts_per_token,
            .experts = experts,
            .tile_tokens = expert_tile_tokens(queue_, mean_tokens(routed)),
            .groups = workspace_.groups,
            .counters = workspace_.group_counters};
  }

  Queue& queue_;
  const RankMemory& memory_;
  const Dimensions& dimensions_;
  const Workspace& workspace_;
  // The choices that route() grouped on its way, which saves a kernel unless they are dispatched.
  const std::int32_t* grouped_ = nullptr;
};

}  // namespace

std::unique_ptr<Ops> make_ops(Queue& queue, const RankMemory& memory) {
  return std::make_unique<CudaOps>(queue, memory);
}

}  // namespace moebius::cuda
