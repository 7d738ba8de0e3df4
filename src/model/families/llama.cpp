#include "model/family.h"

namespace moebius::families {

Family llama() {
  Family family{.architectures = {"LlamaForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 2048})";
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    model.mixers = {read_attention(config, model, {.qkv_bias = bias, .output_bias = bias})};
  };
  return family;
}

}  // namespace moebius::families
