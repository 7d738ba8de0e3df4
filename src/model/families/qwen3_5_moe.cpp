#include "model/family.h"

namespace moebius::families {

Family qwen3_5_moe() {
  Family family = qwen3_next();
  family.architectures = {"Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"};
  family.text_types = {"qwen3_5_moe_text"};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": []})");
    qwen3_next().read(config, model);
  };
  family.names = {{"linear_attn.in_proj_qkv.weight", {Role::kDeltaQuery, Role::kDeltaKey, Role::kDeltaValue}},
                  {"linear_attn.in_proj_z.weight", {Role::kDeltaGate}},
                  {"linear_attn.in_proj_b.weight", {Role::kDeltaBeta}},
                  {"linear_attn.in_proj_a.weight", {Role::kDeltaDecay}}};
  return family;
}

}  // namespace moebius::families
