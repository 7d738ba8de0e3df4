#include "runtime/forward.h"

#include <algorithm>
#include <numeric>
#include <variant>

#include "runtime/routed_experts.h"

namespace moebius {
namespace {

Batch make_batch(const BatchShape& shape, const BatchInputs& inputs, const BatchInputs& on_host) {
  return {.rows = shape.rows,
          .decode_rows = shape.decode_rows,
          .chunk_count = shape.chunks,
          .positions = inputs.positions,
          .slots = inputs.slots,
          .chunks = inputs.chunks,
          .read_states = inputs.read_states,
          .written_states = inputs.written_states,
          .host_positions = on_host.positions,
          .host_chunks = on_host.chunks};
}

}  // namespace

Forward::Forward(const RankContext& context)
    : context_(context),
      model_(context.deployment.model),
      capacity_(context.deployment.capacity),
      memory_(context.deployment.memory),
      ops_(context.device.ops()),
      exchange_(context.device.exchange()),
      weights_(view_weights(context)) {}

void Forward::run(const StepShape& shape, std::byte* packed) const {
  const StepInputs inputs = allocate_step_inputs(context_.at(memory_.plan), shape, capacity_, context_.rank);
  const StepInputs on_host = allocate_step_inputs(packed, shape, capacity_, context_.rank);
  const BatchShape& own = shape.ep[context_.rank];
  auto* last_tokens = context_.at<TokenId>(memory_.last_tokens);

  Hidden hidden{.residual = context_.at<float>(memory_.residual),
                .normed = context_.at<Bf16>(memory_.normed),
                .rows = shape.tp_layers > 0 ? shape.tp.rows : own.rows};
  RowCounts ep_rows{};
  std::ranges::transform(shape.ep, ep_rows.begin(), &BatchShape::rows);
  exchange_.embed({.shard = weights_.embedding,
                   .tokens = inputs.tokens,
                   .last_tokens = last_tokens,
                   .scale = model_.embedding_scale},
                  weights_.first_norm, hidden, shape.tp_layers > 0 ? std::nullopt : std::optional(ep_rows));

  auto* chosen_tokens = context_.at<std::int32_t>(memory_.chosen_tokens);
  run_layers(shape, {.layout = Layout::kTp,
                     .layers = {0, shape.tp_layers},
                     .batch = make_batch(shape.tp, inputs.tp, on_host.tp),
                     .hidden = hidden,
                     .chosen_tokens = chosen_tokens});

  if (shape.tp_layers > 0 && shape.tp_layers < model_.layers) {
    const Hidden kept{.residual = context_.at<float>(memory_.kept_residual),
                      .normed = context_.at<Bf16>(memory_.kept_normed),
                      .rows = own.rows};
    ops_.select_rows(hidden, inputs.kept_rows, kept);
    hidden = kept;
    if (const Indexer& next = model_.mixer(shape.tp_layers).indexer; next.tokens > 0 && next.heads == 0) {
      auto* kept_tokens = context_.at<std::int32_t>(memory_.kept_chosen_tokens);
      ops_.select_indices(chosen_tokens, inputs.kept_rows, own.rows, next.tokens, kept_tokens);
      chosen_tokens = kept_tokens;
    }
  }

  const Stage ep{.layout = Layout::kEp,
                 .layers = {shape.tp_layers, model_.layers - shape.tp_layers},
                 .batch = make_batch(own, inputs.ep, on_host.ep),
                 .hidden = hidden,
                 .rows_by_rank = ep_rows,
                 .chosen_tokens = chosen_tokens};
  run_layers(shape, ep);

  const SampleBatch samples{.samples = inputs.samples,
                            .count = inputs.sample_count,
                            .max_count = shape.samples[context_.rank],
                            .chosen = context_.at<TokenLogprob>(memory_.chosen),
                            .top = context_.at<TopTokens>(memory_.top),
                            .processor_words = inputs.processor_words,
                            .last_tokens = last_tokens};
  if (shape.logit_rows > 0) {
    compute_logits(shape, inputs, hidden);
    ops_.sample(context_.at<float>(memory_.logits), samples);
  }
  exchange_.share_tokens(samples, last_tokens);
}

const Bf16* Forward::given_scales(int layer, int first_kv_head) const {
  const std::ptrdiff_t head = (layer * model_.paged_mixer().kv_heads) + first_kv_head;
  return context_.at<Bf16>(memory_.kv_scales) + (2 * head);
}

void Forward::run_layers(const StepShape& shape, const Stage& stage) const {
  for (int layer = stage.layers.first; layer < stage.layers.end(); ++layer) {
    const LayerWeights& weights = (stage.layout == Layout::kTp ? weights_.tp_layers : weights_.ep_layers)[layer];
    add(stage, mix(stage, weights.mixer, layer), weights.expert_norm);

    if (model_.has_experts(layer)) {
      run_experts(stage, weights, route(shape, stage, weights.router, layer));
    } else {
      add(stage, with_mlp(stage, weights, {}), weights.next_norm);
    }
  }
}

Branch Forward::mix(const Stage& stage, const MixerWeights& weights, int layer) const {
  const Bf16* inputs = stage.hidden.normed;
  KvLayer kv{.pages = context_.at(kv_layer_offset(memory_, layer, stage.layout))};
  if (!model_.mixer(layer).has_state()) {
    kv.page_table = context_.at<std::int32_t>(memory_.page_tables) + page_table_index(capacity_, stage.layout, 0, 0);
    kv.pages_per_slot = capacity_.pages_per_slot();
    kv.format = capacity_.kv_format;
  }
  if (const auto* attention = std::get_if<AttentionWeights>(&weights)) {
    kv.given_scales = kv.format == KvFormat::kFp8 ? given_scales(layer, attention->first_kv_head) : nullptr;
    return ops_.attention(inputs, *attention, kv, stage.batch);
  }
  if (const auto* delta = std::get_if<DeltaWeights>(&weights)) {
    return ops_.delta_rule(inputs, *delta, kv, stage.batch);
  }
  LatentWeights latent = std::get<LatentWeights>(weights);
  latent.chosen_tokens = latent.mixer.indexer.tokens > 0 ? stage.chosen_tokens : nullptr;
  return ops_.latent_attention(inputs, latent, kv, stage.batch);
}

Routed Forward::route(const StepShape& shape, const Stage& stage, Router router, int layer) const {
  if (capacity_.routed_experts_per_row > 0) {
    router.choices =
        context_.at<std::int32_t>(memory_.routed_experts) + route_offset(model_, shape, context_.rank, layer);
  }
  return ops_.route(stage.hidden.normed, router, stage.batch);
}

void Forward::run_experts(const Stage& stage, const LayerWeights& weights, const Routed& routed) const {
  if (stage.layout == Layout::kTp || capacity_.ranks == 1) {
    add(stage, with_mlp(stage, weights, ops_.experts(routed, weights.experts)), weights.next_norm);
    return;
  }
  const int all_rows = std::reduce(stage.rows_by_rank.begin(), stage.rows_by_rank.end());
  const Routed arrived = exchange_.dispatch(ops_.narrow_inputs(routed, weights.experts, all_rows), stage.rows_by_rank);
  if (weights.mlp) {  // a shared expert runs where its rows are, which may be overwritten now that they are sent
    add(stage, with_mlp(stage, weights, {}), weights.next_norm);
  }
  exchange_.combine_add_norm(
      {stage.hidden, ops_.experts(arrived, weights.experts), model_.branch_scale, weights.next_norm},
      stage.rows_by_rank);
}

Branch Forward::with_mlp(const Stage& stage, const LayerWeights& weights, const Branch& branch) const {
  return weights.mlp ? ops_.mlp(stage.hidden.normed, stage.hidden.rows, *weights.mlp, branch) : branch;
}

void Forward::add(const Stage& stage, const Branch& branch, const Norm& norm) const {
  const AddNorm step{.hidden = stage.hidden, .branch = branch, .scale = model_.branch_scale, .norm = norm};
  if (stage.layout == Layout::kTp && capacity_.ranks > 1) {
    exchange_.reduce_add_norm(step);
  } else {
    ops_.add_norm(step);
  }
}

// The head is split by vocabulary in both layouts, so every rank needs every scored row.
void Forward::compute_logits(const StepShape& shape, const StepInputs& inputs, const Hidden& hidden) const {
  auto* rows = context_.at<Bf16>(memory_.scored);
  auto* logits = context_.at<float>(memory_.logits);
  ops_.select_rows(hidden, inputs.scored_rows, {.normed = rows, .rows = inputs.scored_count});
  if (capacity_.ranks == 1) {
    ops_.logits(rows, shape.logit_rows, weights_.head, model_.logit_scale, logits);
    return;
  }
  if (shape.tp_layers < model_.layers) {
    auto* joined = context_.at<Bf16>(memory_.joined);
    exchange_.gather_rows(rows, shape.samples, joined);
    rows = joined;
  }
  auto* shard = context_.at<float>(memory_.logit_shard);
  ops_.logits(rows, shape.logit_rows, weights_.head, model_.logit_scale, shard);
  exchange_.scatter_logits(shard, inputs.owners, shape.logit_rows, shape.samples, logits);
}

}  // namespace moebius
