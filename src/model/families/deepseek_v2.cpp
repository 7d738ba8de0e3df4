#include "model/family.h"

namespace moebius::families {

Family deepseek_v2() {
  Family family{.architectures = {"DeepseekV2ForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 2048, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
                        "v_head_dim": 128, "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy",
                        "first_k_dense_replace": 0})";
  family.synonyms = {{"num_experts", "n_routed_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"scoring_func": "softmax", "norm_topk_prob": false, "moe_layer_freq": 1,
                       "rope_interleave": true})");
    model.mixers = {read_latent(config, model)};
    read_experts(config, model, "n_routed_experts", "moe_intermediate_size");
    model.routing = {.renormalize = false, .scale = config.factor("routed_scaling_factor")};
    if (const std::string method = config.text("topk_method"); method != "greedy") {
      config.expect(method == "group_limited_greedy", "topk_method", "greedy or group_limited_greedy");
      read_expert_groups(config, model);
    }
    read_shared_experts(config, model, "n_shared_experts");
    read_leading_dense_layers(config, model);
  };
  return family;
}

}  // namespace moebius::families
