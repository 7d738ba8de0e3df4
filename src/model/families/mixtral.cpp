#include "model/family.h"

namespace moebius::families {

Family mixtral() {
  Family family{.architectures = {"MixtralForCausalLM"}};
  family.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                        "rope_theta": 1e6})";
  family.synonyms = {{"num_experts", "num_local_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    model.mixers = {read_attention(config, model)};
    read_experts(config, model, "num_experts", "intermediate_size");
  };
  family.names = {{"block_sparse_moe.gate.weight", {Role::kRouter}},
                  {"block_sparse_moe.experts.{}.w1.weight", {Role::kGate}},
                  {"block_sparse_moe.experts.{}.w3.weight", {Role::kUp}},
                  {"block_sparse_moe.experts.{}.w2.weight", {Role::kDown}},
                  {"mlp.gate.weight", {Role::kRouter}},
                  {"mlp.experts.gate_up_proj", {Role::kGate, Role::kUp}},
                  {"mlp.experts.down_proj", {Role::kDown}}};
  return family;
}

}  // namespace moebius::families
