#include <string>

#include "model/family.h"

namespace moebius::families {
namespace {

Mixer read_mimo_attention(const Config& config, ModelSpec& model, bool windowed) {
  AttentionForm form{.qkv_bias = config.flag("attention_bias"),
                     .value_size = config.size("v_head_dim", kMaxHeadSize),
                     .rope = {.partial = true, .layer_type = "full_attention"}};
  if (windowed) {
    form.windowed = form.sinks = true;
    form.kv_heads = config.has("swa_num_key_value_heads") ? config.size("swa_num_key_value_heads", kMaxHeads)
                                                          : 2 * config.size("num_key_value_heads", kMaxHeads);
    form.rope = {.partial = true, .base_key = "swa_rope_theta", .layer_type = "sliding_attention"};
  }
  Mixer mixer = read_attention(config, model, form);
  mixer.value_scale = static_cast<float>(config.positive_or("attention_value_scale", 1.0));
  return mixer;
}

}  // namespace

// Its makers' configs have lists of numbers where transformers' have lists of words, and keys that start with "swa_".
Family mimo_v2_flash() {
  Family family{.architectures = {"MiMoV2FlashForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 4,
                        "head_dim": 192, "v_head_dim": 128, "sliding_window": 128, "attention_value_scale": 0.707,
                        "rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334, "n_group": 1,
                        "topk_group": 1, "norm_topk_prob": true, "first_k_dense_replace": 1})";
  family.synonyms = {{"num_local_experts", "n_routed_experts", "num_experts"},
                     {"rms_norm_eps", "layernorm_epsilon"},
                     {"sliding_window", "sliding_window_size"}};
  family.read = [](const Config& config, ModelSpec& model) {
    config.require(R"({"add_swa_attention_sink_bias": true, "add_full_attention_sink_bias": false,
                       "n_shared_experts": 0})");
    for (const std::string key : {"num_attention_heads", "head_dim", "v_head_dim"}) {
      config.expect(!config.has("swa_" + key) || config.size("swa_" + key, kMaxHeads) == config.size(key, kMaxHeads),
                    "swa_" + key, "the same as " + key);
    }
    const auto is_windowed = [](int layer) { return layer > 0 && layer % 6 != 5; };
    assign_mixers(model,
                  config.has("layer_types")
                      ? config.for_layers("layer_types", model.layers, {"full_attention", "sliding_attention"})
                      : read_layer_list(config, model, "hybrid_layer_pattern", {"0", "1"}, is_windowed),
                  {read_mimo_attention(config, model, false), read_mimo_attention(config, model, true)});
    read_experts(config, model, "n_routed_experts", "moe_intermediate_size");
    read_sigmoid_routing(config, model);
    if (config.has("moe_layer_freq") && !config.has("mlp_layer_types")) {
      set_dense_layers(model, config.for_layers("moe_layer_freq", model.layers, {"0", "1"}));
    } else {
      read_leading_dense_layers(config, model);
    }
  };
  family.names = {{"self_attn.attention_sink_bias", {Role::kSinks}}, {"self_attn.sinks", {Role::kSinks}}};
  return family;
}

}  // namespace moebius::families
