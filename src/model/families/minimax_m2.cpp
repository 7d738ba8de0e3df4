#include "model/family.h"

namespace moebius::families {

Family minimax_m2() {
  Family family{.architectures = {"MiniMaxM2ForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128,
                        "rope_theta": 5e6, "eos_token_id": 200020})";
  family.synonyms = {{"num_experts", "num_local_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"use_qk_norm": true, "qk_norm_type": "per_layer", "scoring_func": "sigmoid",
                       "use_routing_bias": true, "shared_intermediate_size": 0, "attention_bias": false})");
    require_each_layer(config, model, "attn_type_list", {"1"});
    // Its makers give the size of what turns, and transformers its share of a head.
    const RopeForm rope{.partial = config.has("partial_rotary_factor"),
                        .size = config.has("rotary_dim")
                                    ? config.multiple("rotary_dim", 16, config.size("head_dim", kMaxHeadSize))
                                    : 0};
    model.mixers = {read_attention(config, model, {.norms = HeadNorms::kAcrossHeads, .rope = rope})};
    config.expect(rope.size == 0 || rope.size == model.mixers[0].rope.size, "rotary_dim",
                  "what partial_rotary_factor makes it");
    read_experts(config, model, "num_local_experts", "intermediate_size");
    model.routing.sigmoid = model.choice_bias = true;
  };
  family.names = mixtral().names;
  family.names.push_back({"block_sparse_moe.e_score_correction_bias", {Role::kChoiceBias}});
  family.names.push_back({"mlp.e_score_correction_bias", {Role::kChoiceBias}});
  return family;
}

}  // namespace moebius::families
