#include "model/family.h"

namespace moebius::families {

Family qwen2_moe() {
  Family family{.architectures = {"Qwen2MoeForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 16, "norm_topk_prob": false,
                        "intermediate_size": 5632, "shared_expert_intermediate_size": 5632, "qkv_bias": true})";
  family.synonyms = {{"num_experts", "num_local_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    model.mixers = {read_attention(config, model, {.qkv_bias = config.flag("qkv_bias")})};
    require_each_layer(config, model, "layer_types", {"full_attention"});
    refuse_switched_window(config, model);
    read_experts(config, model, "num_experts", "moe_intermediate_size");
    model.routing.renormalize = config.flag("norm_topk_prob");
    read_gated_shared_expert(config, model);
    read_scattered_dense_layers(config, model);
  };
  family.shared_experts = {"mlp.shared_expert."};
  return family;
}

}  // namespace moebius::families
