#include "model/family.h"

namespace moebius::families {

Family qwen3_moe() {
  Family family{.architectures = {"Qwen3MoeForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "norm_topk_prob": false,
                        "intermediate_size": 6144})";
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    model.mixers = {
        read_attention(config, model, {.norms = HeadNorms::kEachHead, .qkv_bias = bias, .output_bias = bias})};
    refuse_switched_window(config, model);
    read_experts(config, model, "num_experts", "moe_intermediate_size");
    model.routing.renormalize = config.flag("norm_topk_prob");
    read_scattered_dense_layers(config, model);
  };
  return family;
}

}  // namespace moebius::families
