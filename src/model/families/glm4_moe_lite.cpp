#include "model/family.h"

namespace moebius::families {

Family glm4_moe_lite() {
  Family family = deepseek_v3();
  family.architectures = {"Glm4MoeLiteForCausalLM"};
  family.defaults = R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768,
                        "qk_nope_head_dim": 192, "v_head_dim": 256, "n_shared_experts": 1,
                        "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
                        "first_k_dense_replace": 1})";
  return family;
}

}  // namespace moebius::families
