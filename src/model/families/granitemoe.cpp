#include "model/family.h"

namespace moebius::families {

Family granitemoe() {
  Family family{.architectures = {"GraniteMoeForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 2048, "embedding_multiplier": 1, "attention_multiplier": 1,
                        "residual_multiplier": 1, "logits_scaling": 1})";
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    model.mixers = {read_attention(
        config, model, {.qkv_bias = bias, .output_bias = bias, .scale = config.factor("attention_multiplier")})};
    // Its softmax over the chosen experts equals a renormalised softmax over all of them.
    read_experts(config, model, "num_experts", "intermediate_size");
    model.embedding_scale = config.factor("embedding_multiplier");
    model.branch_scale = config.factor("residual_multiplier");
    model.logit_scale = 1.0F / config.factor("logits_scaling");
  };
  family.names = {{"block_sparse_moe.router.layer.weight", {Role::kRouter}},
                  {"block_sparse_moe.input_linear.weight", {Role::kGate, Role::kUp}},
                  {"block_sparse_moe.output_linear.weight", {Role::kDown}},
                  {"block_sparse_moe.router.weight", {Role::kRouter}},
                  {"block_sparse_moe.experts.gate_up_proj", {Role::kGate, Role::kUp}},
                  {"block_sparse_moe.experts.down_proj", {Role::kDown}}};
  return family;
}

}  // namespace moebius::families
