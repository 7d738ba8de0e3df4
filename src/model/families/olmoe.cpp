#include "model/family.h"

namespace moebius::families {

Family olmoe() {
  Family family{.architectures = {"OlmoeForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "norm_topk_prob": false})";
  family.read = [](const Config& config, ModelSpec& model) {
    const bool bias = config.flag("attention_bias");
    model.mixers = {
        read_attention(config, model, {.norms = HeadNorms::kAcrossHeads, .qkv_bias = bias, .output_bias = bias})};
    read_experts(config, model, "num_experts", "intermediate_size");
    model.routing.renormalize = config.flag("norm_topk_prob");
  };
  return family;
}

}  // namespace moebius::families
