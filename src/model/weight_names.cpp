#include "model/weight_names.h"

#include <format>

#include "model/family.h"

namespace moebius {
namespace {

WeightName spell_expert(const ModelSpec& model, const Tensor& tensor, const std::string& layer,
                        const ExpertForm& form) {
  const std::uint64_t experts = model.experts;
  const std::uint64_t width = model.expert_width;
  const std::uint64_t hidden = model.hidden;
  const bool down = tensor.role == Role::kDown;
  const bool up = tensor.role == Role::kUp;
  if (form.fused()) {
    return down ? WeightName{layer + std::string(form.down), {experts, hidden, width}, tensor.expert}
                : WeightName{
                      layer + std::string(form.gate), {experts, 2 * width, hidden}, (2 * tensor.expert) + (up ? 1 : 0)};
  }
  const auto name = [&](std::string_view pattern) {
    return layer + std::vformat(pattern, std::make_format_args(tensor.expert));
  };
  return down ? WeightName{name(form.down), {hidden, width}}
              : WeightName{name(up ? form.up : form.gate), {width, hidden}};
}

}  // namespace

std::vector<WeightName> weight_names(const ModelSpec& model, const Tensor& tensor) {
  const Family& family = find_family(model.family);
  const std::string layer = std::format("model.layers.{}.", tensor.layer);
  const std::string mlp = layer + (model.has_experts(tensor.layer) ? "mlp.shared_expert." : "mlp.");
  const Shape vector = {static_cast<std::uint64_t>(tensor.columns)};
  const Shape matrix = {static_cast<std::uint64_t>(tensor.rows), vector.front()};
  std::vector<WeightName> all;
  switch (tensor.role) {
    case Role::kEmbedding:
      all.push_back({"model.embed_tokens.weight", matrix});
      if (model.tied_embeddings) {
        all.push_back({std::string(kHeadName), matrix});
      }
      break;
    case Role::kHead:
      return {{std::string(kHeadName), matrix}};
    case Role::kFinalNorm:
      return {{"model.norm.weight", vector}};
    case Role::kAttentionNorm:
      return {{layer + "input_layernorm.weight", vector}};
    case Role::kQuery:
      return {{layer + "self_attn.q_proj.weight", matrix}};
    case Role::kKey:
      return {{layer + "self_attn.k_proj.weight", matrix}};
    case Role::kValue:
      return {{layer + "self_attn.v_proj.weight", matrix}};
    case Role::kOutput:
      return {{layer + "self_attn.o_proj.weight", matrix}};
    case Role::kQueryBias:
      return {{layer + "self_attn.q_proj.bias", vector}};
    case Role::kKeyBias:
      return {{layer + "self_attn.k_proj.bias", vector}};
    case Role::kValueBias:
      return {{layer + "self_attn.v_proj.bias", vector}};
    case Role::kOutputBias:
      return {{layer + "self_attn.o_proj.bias", vector}};
    case Role::kQueryNorm:
      return {{layer + "self_attn.q_norm.weight", vector}};
    case Role::kKeyNorm:
      return {{layer + "self_attn.k_norm.weight", vector}};
    case Role::kExpertNorm:
      return {{layer + "post_attention_layernorm.weight", vector}};
    case Role::kMlpGate:
      return {{mlp + "gate_proj.weight", matrix}};
    case Role::kMlpUp:
      return {{mlp + "up_proj.weight", matrix}};
    case Role::kMlpDown:
      return {{mlp + "down_proj.weight", matrix}};
    case Role::kMlpScale:
      return {{layer + "mlp.shared_expert_gate.weight", matrix}};
    case Role::kRouter:
      for (const std::string_view router : family.experts.routers) {
        all.push_back({layer + std::string(router), matrix});
      }
      break;
    case Role::kGate:
    case Role::kUp:
    case Role::kDown:
      for (const ExpertForm& form : family.experts.forms) {
        all.push_back(spell_expert(model, tensor, layer, form));
      }
      break;
  }
  return all;
}

}  // namespace moebius
