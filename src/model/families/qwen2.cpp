#include "model/family.h"

namespace moebius::families {

Family qwen2() {
  Family family{.architectures = {"Qwen2ForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})";
  family.read = [](const Config& config, ModelSpec& model) {
    model.mixers = {read_attention(config, model, {.qkv_bias = true})};
    require_each_layer(config, model, "layer_types", {"full_attention"});
    refuse_switched_window(config, model);
  };
  return family;
}

}  // namespace moebius::families
