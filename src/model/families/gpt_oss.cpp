#include <nlohmann/json.hpp>

#include "model/family.h"

namespace moebius::families {

Family gpt_oss() {
  Family family{.architectures = {"GptOssForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
                        "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rope_theta": 150000,
                        "rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                         "original_max_position_embeddings": 4096}})";
  family.synonyms = {{"num_experts", "num_local_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"swiglu_limit": 7, "swiglu_alpha": 1.702})");
    config.refuse_null("rope_scaling");  // transformers would take it for the default
    const bool bias = config.flag("attention_bias");
    read_windowed_layers(config, model, {.qkv_bias = bias, .output_bias = bias, .sinks = true},
                         [](int layer) { return layer % 2 == 0; });
    read_experts(config, model, "num_local_experts", "intermediate_size");
    if (config.overrides().contains("experts_per_token") && config.has("experts_per_token")) {
      config.expect(config.at("experts_per_token") == model.experts_per_token, "experts_per_token",
                    "the same as num_experts_per_tok, which is the one that transformers reads");
    }
    model.router_bias = model.expert_biases = true;
    model.swiglu_limit = 7.0F;
  };
  family.names = {{"mlp.router.weight", {Role::kRouter}},
                  {"mlp.experts.gate_up_proj", {Role::kGate, Role::kUp}, Holder::Turn::kRow, /*transposed=*/true},
                  {"mlp.experts.down_proj", {Role::kDown}, Holder::Turn::kAllRows, /*transposed=*/true}};
  return family;
}

}  // namespace moebius::families
