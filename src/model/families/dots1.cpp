#include "model/family.h"

namespace moebius::families {

Family dots1() {
  Family family{.architectures = {"Dots1ForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 2048, "num_key_value_heads": 32, "sliding_window": 4096,
                        "max_window_layers": 62, "n_group": 1, "topk_group": 1, "norm_topk_prob": false,
                        "routed_scaling_factor": 1, "first_k_dense_replace": 0})";
  family.synonyms = {{"num_local_experts", "n_routed_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    read_windowed_layers(
        config, model, {.norms = HeadNorms::kEachHead, .qkv_bias = bias, .output_bias = bias}, [&](int layer) {
          return config.has("sliding_window") && layer >= config.count("max_window_layers", kMaxLayers);
        });
    // Some of its configs give DeepSeek's topk_method as the scoring_func.
    if (!config.has("scoring_func") || config.text("scoring_func") != "noaux_tc") {
      config.require(R"({"scoring_func": "sigmoid"})");
    }
    config.require(R"({"topk_method": "noaux_tc", "moe_layer_freq": 1})");
    read_experts(config, model, "n_routed_experts", "moe_intermediate_size");
    model.choice_bias = true;
    model.routing = {
        .renormalize = config.flag("norm_topk_prob"), .sigmoid = true, .scale = config.factor("routed_scaling_factor")};
    read_expert_groups(config, model);
    read_shared_experts(config, model, "n_shared_experts");
    read_leading_dense_layers(config, model);
  };
  return family;
}

}  // namespace moebius::families
