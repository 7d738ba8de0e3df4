#include "model/family.h"

namespace moebius::families {

Family qwen3() {
  Family family{.architectures = {"Qwen3ForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128})";
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    model.mixers = {
        read_attention(config, model, {.norms = HeadNorms::kEachHead, .qkv_bias = bias, .output_bias = bias})};
    require_each_layer(config, model, "layer_types", {"full_attention"});
    refuse_switched_window(config, model);
  };
  return family;
}

}  // namespace moebius::families
