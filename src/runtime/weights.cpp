#include "runtime/weights.h"

#include "layout/placement.h"
#include "model/tensors.h"

namespace moebius {
namespace {

// What the rank computes with in `layout`, which may be only part of what it holds. It has the padding of experts,
// MLPs and the vocabulary. Of experts, it is the first. Empty if the model has no such tensor.
Matrix view(const RankContext& context, Role role, int layer, Layout layout) {
  const auto& [model, sharding, capacity, memory] = context.deployment;
  if (!tensor_kind(role).exists(model, layer)) {
    return {};
  }
  const Tensor tensor = describe_tensor(model, role, layer);
  const bool is_expert = tensor_kind(role).scope == Scope::kExpert;
  const Placement placement = place_tensor(context.deployment, tensor, context.rank, layout);
  const Share used = padded_share_of(model, sharding, tensor, context.rank, layout);
  const Share held = is_expert ? used : placement.share;
  const int row = used.rows.first - held.rows.first;
  const int column = used.columns.first - held.columns.first;
  Matrix matrix{.rows = used.rows.count, .columns = used.columns.count};
  if (!tensor.format.is_quantized()) {
    matrix.data = context.at<Bf16>(placement.offsets[0]) + (std::ptrdiff_t{row} * placement.stride) + column;
    matrix.stride = placement.stride;
    return matrix;
  }
  matrix.packed = without_repeats(packed_from(placement.packed(context.at(0)), row, column), used.columns.first);
  return matrix;
}

// Of a tensor in BF16.
const Bf16* start_of(const RankContext& context, Role role, int layer) {
  return context.at<Bf16>(tensor_offsets(context.deployment.memory, role, layer)[0]);
}

Norm norm(const RankContext& context, Role role, int layer) {
  return {.weight = start_of(context, role, layer), .epsilon = context.deployment.model.norm_epsilon};
}

AttentionWeights view_attention(const RankContext& context, int layer, Layout layout) {
  const ModelSpec& model = context.deployment.model;
  const Sharding& sharding = context.deployment.sharding;
  const bool tp = layout == Layout::kTp;
  const auto bias = [&](Role role) { return view(context, role, layer, layout).data; };
  return {.query = view(context, Role::kQuery, layer, layout),
          .key = view(context, Role::kKey, layer, layout),
          .value = view(context, Role::kValue, layer, layout),
          .output = view(context, Role::kOutput, layer, layout),
          .query_norm = model.head_norms ? norm(context, Role::kQueryNorm, layer) : Norm{},
          .key_norm = model.head_norms ? norm(context, Role::kKeyNorm, layer) : Norm{},
          .rope_frequencies = context.at<float>(context.deployment.memory.rope_frequencies),
          .scale = model.attention_scale,
          .query_bias = bias(Role::kQueryBias),
          .key_bias = bias(Role::kKeyBias),
          .value_bias = bias(Role::kValueBias),
          .output_bias = !tp || context.rank == 0 ? bias(Role::kOutputBias) : nullptr,  // once in the sum
          .norms_span_heads = model.norms_span_heads,
          .first_query_head = tp ? sharding.query_heads_of(context.rank).first : 0,
          .first_kv_head = tp ? sharding.kv_heads_of(context.rank).first : 0};
}

LayerWeights view_layer(const RankContext& context, int layer, Layout layout) {
  const ModelSpec& model = context.deployment.model;
  const Sharding& sharding = context.deployment.sharding;
  const bool tp = layout == Layout::kTp;
  LayerWeights weights{.attention = view_attention(context, layer, layout),
                       .expert_norm = norm(context, Role::kExpertNorm, layer),
                       .next_norm = layer + 1 < model.layers ? norm(context, Role::kAttentionNorm, layer + 1)
                                                             : norm(context, Role::kFinalNorm, 0)};
  if (model.has_experts(layer)) {
    weights.router = {.weights = view(context, Role::kRouter, layer, layout), .renormalize = model.renormalize_routing};
    weights.experts = {.gate = view(context, Role::kGate, layer, layout),
                       .up = view(context, Role::kUp, layer, layout),
                       .down = view(context, Role::kDown, layer, layout),
                       .count = tp ? sharding.experts : sharding.experts / sharding.ranks,
                       .width = tp ? sharding.expert_width / sharding.ranks : sharding.expert_width,
                       .expert_counter = context.at<std::uint32_t>(context.deployment.memory.expert_counter)};
  }
  if (model.mlp_width(layer) > 0) {
    weights.mlp = {.gate = view(context, Role::kMlpGate, layer, layout),
                   .up = view(context, Role::kMlpUp, layer, layout),
                   .down = view(context, Role::kMlpDown, layer, layout),
                   .scale = view(context, Role::kMlpScale, layer, layout)};
  }
  return weights;
}

std::vector<LayerWeights> view_layers(const RankContext& context, Layout layout) {
  std::vector<LayerWeights> layers;
  const Capacity& capacity = context.deployment.capacity;
  for (int layer = 0; capacity.runs(layout) && layer < capacity.layers; ++layer) {
    layers.push_back(view_layer(context, layer, layout));
  }
  return layers;
}

}  // namespace

Weights view_weights(const RankContext& context) {
  const Role head = context.deployment.model.tied_embeddings ? Role::kEmbedding : Role::kHead;
  return {.embedding = start_of(context, Role::kEmbedding, 0),
          .first_norm = norm(context, Role::kAttentionNorm, 0),
          .tp_layers = view_layers(context, Layout::kTp),
          .ep_layers = view_layers(context, Layout::kEp),
          .head = view(context, head, 0, held_layout(context.deployment.capacity))};
}

}  // namespace moebius
