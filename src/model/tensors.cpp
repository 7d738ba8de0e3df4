#include "model/tensors.h"

#include <algorithm>
#include <array>

namespace moebius {
namespace {

bool always(const ModelSpec& /*model*/, int /*layer*/) { return true; }
bool if_untied(const ModelSpec& model, int /*layer*/) { return !model.tied_embeddings; }
bool if_qkv_bias(const ModelSpec& model, int /*layer*/) { return model.qkv_bias; }
bool if_output_bias(const ModelSpec& model, int /*layer*/) { return model.output_bias; }
bool if_head_norms(const ModelSpec& model, int /*layer*/) { return model.head_norms; }
bool if_experts(const ModelSpec& model, int layer) { return model.has_experts(layer); }
bool if_mlp(const ModelSpec& model, int layer) { return model.mlp_width(layer) > 0; }
bool if_shared_expert(const ModelSpec& model, int layer) { return model.has_experts(layer) && model.shared_width > 0; }

constexpr bool kAdjoins = true;

constexpr auto kKinds = std::to_array<TensorKind>({
    {Role::kEmbedding, Scope::kModel, "model.embed_tokens.weight", Axis::kVocabulary, Axis::kHidden,
     Purpose::kEmbedding, always},
    {Role::kHead, Scope::kModel, "lm_head.weight", Axis::kVocabulary, Axis::kHidden, Purpose::kEmbedding, if_untied},
    {Role::kFinalNorm, Scope::kModel, "model.norm.weight", Axis::kAbsent, Axis::kHidden, Purpose::kFinalNorm, always},

    {Role::kAttentionNorm, Scope::kLayer, "input_layernorm.weight", Axis::kAbsent, Axis::kHidden, Purpose::kNorm,
     always},
    {Role::kQuery, Scope::kLayer, "self_attn.q_proj.weight", Axis::kQueries, Axis::kHidden, Purpose::kQueryOrKey,
     always},
    {Role::kKey, Scope::kLayer, "self_attn.k_proj.weight", Axis::kKeys, Axis::kHidden, Purpose::kQueryOrKey, always,
     kAdjoins},
    {Role::kValue, Scope::kLayer, "self_attn.v_proj.weight", Axis::kValues, Axis::kHidden, Purpose::kProjection, always,
     kAdjoins},
    {Role::kOutput, Scope::kLayer, "self_attn.o_proj.weight", Axis::kHidden, Axis::kAttended, Purpose::kBranch, always},
    {Role::kQueryBias, Scope::kLayer, "self_attn.q_proj.bias", Axis::kAbsent, Axis::kQueries, Purpose::kBias,
     if_qkv_bias},
    {Role::kKeyBias, Scope::kLayer, "self_attn.k_proj.bias", Axis::kAbsent, Axis::kKeys, Purpose::kBias, if_qkv_bias},
    {Role::kValueBias, Scope::kLayer, "self_attn.v_proj.bias", Axis::kAbsent, Axis::kValues, Purpose::kBias,
     if_qkv_bias},
    {Role::kOutputBias, Scope::kLayer, "self_attn.o_proj.bias", Axis::kAbsent, Axis::kHidden, Purpose::kBranchBias,
     if_output_bias},
    {Role::kQueryNorm, Scope::kLayer, "self_attn.q_norm.weight", Axis::kAbsent, Axis::kQueryNorm, Purpose::kHeadNorm,
     if_head_norms},
    {Role::kKeyNorm, Scope::kLayer, "self_attn.k_norm.weight", Axis::kAbsent, Axis::kKeyNorm, Purpose::kHeadNorm,
     if_head_norms},

    {Role::kExpertNorm, Scope::kLayer, "post_attention_layernorm.weight", Axis::kAbsent, Axis::kHidden, Purpose::kNorm,
     always},
    {Role::kRouter, Scope::kLayer, "", Axis::kExperts, Axis::kHidden, Purpose::kProjection, if_experts},
    {Role::kGate, Scope::kExpert, "", Axis::kExpertChannels, Axis::kHidden, Purpose::kProjection, if_experts},
    {Role::kUp, Scope::kExpert, "", Axis::kExpertChannels, Axis::kHidden, Purpose::kProjection, if_experts, kAdjoins},
    {Role::kDown, Scope::kExpert, "", Axis::kHidden, Axis::kExpertChannels, Purpose::kExpertBranch, if_experts,
     kAdjoins},
    {Role::kMlpGate, Scope::kMlp, "gate_proj.weight", Axis::kMlpChannels, Axis::kHidden, Purpose::kProjection, if_mlp},
    {Role::kMlpUp, Scope::kMlp, "up_proj.weight", Axis::kMlpChannels, Axis::kHidden, Purpose::kProjection, if_mlp},
    {Role::kMlpDown, Scope::kMlp, "down_proj.weight", Axis::kHidden, Axis::kMlpChannels, Purpose::kBranch, if_mlp},
    {Role::kMlpScale, Scope::kLayer, "mlp.shared_expert_gate.weight", Axis::kOne, Axis::kHidden, Purpose::kProjection,
     if_shared_expert},
});
static_assert(kKinds.size() == kRoles);

int size_of(Axis axis, const ModelSpec& model, int layer) {
  const int queries = model.query_heads * model.head_size;
  const int keys = model.kv_heads * model.head_size;
  switch (axis) {
    case Axis::kHidden:
      return model.hidden;
    case Axis::kVocabulary:
      return model.vocabulary;
    case Axis::kQueries:
    case Axis::kAttended:
      return queries;
    case Axis::kKeys:
    case Axis::kValues:
      return keys;
    case Axis::kQueryNorm:
      return model.norms_span_heads ? queries : model.head_size;
    case Axis::kKeyNorm:
      return model.norms_span_heads ? keys : model.head_size;
    case Axis::kExperts:
      return model.experts;
    case Axis::kExpertChannels:
      return model.expert_width;
    case Axis::kMlpChannels:
      return model.mlp_width(layer);
    case Axis::kAbsent:
    case Axis::kOne:
      break;
  }
  return 1;
}

}  // namespace

std::span<const TensorKind> tensor_kinds() { return kKinds; }

const TensorKind& tensor_kind(Role role) { return *std::ranges::find(kKinds, role, &TensorKind::role); }

Format format_of(const ModelSpec& model, Role role, int layer) {
  return model.formats.empty() ? Format{} : model.formats[(layer * kRoles) + static_cast<std::size_t>(role)];
}

void set_format(ModelSpec& model, Role role, int layer, const Format& format) {
  model.formats.resize(model.layers * kRoles);
  model.formats[(layer * kRoles) + static_cast<std::size_t>(role)] = format;
}

Tensor describe_tensor(const ModelSpec& model, Role role, int layer, int expert) {
  const TensorKind& kind = tensor_kind(role);
  const Format format = format_of(model, role, layer);
  const bool transposed = kind.by_columns() && !format.is_quantized();
  return {.role = role,
          .layer = layer,
          .expert = expert,
          .rows = size_of(transposed ? kind.columns : kind.rows, model, layer),
          .columns = size_of(transposed ? kind.rows : kind.columns, model, layer),
          .format = format,
          .transposed = transposed};
}

std::vector<Tensor> list_tensors(const ModelSpec& model) {
  std::vector<Tensor> tensors;
  for (int layer = 0; layer < model.layers; ++layer) {
    for (const TensorKind& kind : kKinds) {
      if (!kind.exists(model, layer) || (kind.scope == Scope::kModel && layer > 0)) {
        continue;
      }
      for (int expert = 0; expert < (kind.scope == Scope::kExpert ? model.experts : 1); ++expert) {
        tensors.push_back(describe_tensor(model, kind.role, layer, expert));
      }
    }
  }
  return tensors;
}

}  // namespace moebius
