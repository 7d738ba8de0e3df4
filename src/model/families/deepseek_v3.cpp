#include "model/family.h"

namespace moebius::families {

Family deepseek_v3() {
  Family family{.architectures = {"DeepseekV3ForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
                        "v_head_dim": 128, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8,
                        "topk_group": 4, "norm_topk_prob": true, "first_k_dense_replace": 3})";
  family.synonyms = {{"num_local_experts", "n_routed_experts", "num_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    model.mixers = {read_latent(config, model)};
    read_deepseek_experts(config, model);
  };
  family.mtp = Family::Mtp::kFurtherLayer;
  return family;
}

}  // namespace moebius::families
