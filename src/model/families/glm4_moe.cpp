#include "model/family.h"

namespace moebius::families {

Family glm4_moe() {
  Family family{.architectures = {"Glm4MoeForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
                        "partial_rotary_factor": 0.5, "use_qk_norm": false, "n_shared_experts": 1, "n_group": 1,
                        "topk_group": 1, "norm_topk_prob": true, "first_k_dense_replace": 1})";
  family.synonyms = {{"num_local_experts", "n_routed_experts", "num_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    const HeadNorms norms = config.flag("use_qk_norm") ? HeadNorms::kEachHead : HeadNorms::kNone;
    model.mixers = {read_attention(
        config, model, {.norms = norms, .qkv_bias = config.flag("attention_bias"), .rope = {.partial = true}})};
    read_deepseek_experts(config, model);
  };
  family.mtp = Family::Mtp::kFurtherLayer;
  return family;
}

}  // namespace moebius::families
