#include "model/family.h"

namespace moebius::families {

Family qwen3_next() {
  Family family{.architectures = {"Qwen3NextForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256,
                        "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_num_key_heads": 16,
                        "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512, "norm_topk_prob": true,
                        "intermediate_size": 5632})";
  family.synonyms = {{"num_experts", "num_local_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"attn_output_gate": true, "use_sliding_window": false})");
    const bool bias = config.flag("attention_bias");
    const Mixer full = read_attention(config, model,
                                      {.norms = HeadNorms::kEachHead,
                                       .qkv_bias = bias,
                                       .output_bias = bias,
                                       .gated = true,
                                       .rope = {.partial = true}});
    const auto is_full = [&](int layer) {
      return (layer + 1) % config.size("full_attention_interval", kMaxLayers) == 0;
    };
    assign_mixers(model, read_layer_list(config, model, "layer_types", {"linear_attention", "full_attention"}, is_full),
                  {read_delta(config), full});
    model.norm_offset = 1.0F;
    read_experts(config, model, "num_experts", "moe_intermediate_size");
    model.routing.renormalize = config.flag("norm_topk_prob");
    read_gated_shared_expert(config, model);
    read_scattered_dense_layers(config, model);
  };
  family.names = {{"linear_attn.in_proj_qkvz.weight",
                   {Role::kDeltaQuery, Role::kDeltaKey, Role::kDeltaValue, Role::kDeltaGate},
                   Holder::Turn::kKeyHead},
                  {"linear_attn.in_proj_ba.weight", {Role::kDeltaBeta, Role::kDeltaDecay}, Holder::Turn::kKeyHead}};
  family.shared_experts = {"mlp.shared_expert."};
  family.mtp = Family::Mtp::kOwnModule;
  return family;
}

}  // namespace moebius::families
