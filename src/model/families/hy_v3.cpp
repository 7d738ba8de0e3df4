#include "model/family.h"

namespace moebius::families {

Family hy_v3() {
  Family family{.architectures = {"HYV3ForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
                        "head_dim": 128, "rope_theta": 11158840, "num_shared_experts": 1,
                        "router_scaling_factor": 2.826, "first_k_dense_replace": 1})";
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"qk_norm": true, "route_norm": true, "moe_router_use_sigmoid": true,
                       "moe_router_enable_expert_bias": true})");
    const bool bias = config.flag("attention_bias");
    model.mixers = {
        read_attention(config, model, {.norms = HeadNorms::kEachHead, .qkv_bias = bias, .output_bias = bias})};
    read_experts(config, model, "num_experts", "moe_intermediate_size");
    model.routing = {.sigmoid = true, .scale = config.factor("router_scaling_factor")};
    model.choice_bias = true;
    read_shared_experts(config, model, "num_shared_experts");
    read_leading_dense_layers(config, model);
  };
  family.names = {{"mlp.router.gate.weight", {Role::kRouter}},
                  {"mlp.expert_bias", {Role::kChoiceBias}},
                  {"mlp.gate.weight", {Role::kRouter}},
                  {"mlp.e_score_correction_bias", {Role::kChoiceBias}}};
  family.shared_experts = {"mlp.shared_mlp.", "mlp.shared_experts."};
  family.mtp = Family::Mtp::kFurtherLayer;
  family.mtp_final_norm = "final_layernorm.weight";
  return family;
}

}  // namespace moebius::families
