#include "model/family.h"

#include <format>
#include <string>

#include "base/error.h"

namespace moebius {
namespace {

constexpr Setting kAlways{.fixed = true};
constexpr Setting kAttentionBias{"attention_bias"};
constexpr Setting kNormTopkProb{"norm_topk_prob"};

constexpr std::string_view kMlpRouter = "mlp.gate.weight";
constexpr ExpertForm kOneByOne{.gate = "mlp.experts.{}.gate_proj.weight",
                               .up = "mlp.experts.{}.up_proj.weight",
                               .down = "mlp.experts.{}.down_proj.weight"};
constexpr ExpertForm kFused{.gate = "mlp.experts.gate_up_proj", .down = "mlp.experts.down_proj"};

Family qwen3_moe() {
  return {
      .model_type = "qwen3_moe",
      .architecture = "Qwen3MoeForCausalLM",
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "norm_topk_prob": false,
                      "intermediate_size": 6144})",
      .head_norms = HeadNorms::kEachHead,
      .qkv_bias = kAttentionBias,
      .output_bias = kAttentionBias,
      .has_window_switch = true,
      .experts = {.width_key = "moe_intermediate_size",
                  .renormalize = kNormTopkProb,
                  .among_dense_layers = true,
                  .routers = {kMlpRouter},
                  .forms = {kOneByOne, kFused}},
  };
}

Family qwen2_moe() {
  return {
      .model_type = "qwen2_moe",
      .architecture = "Qwen2MoeForCausalLM",
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 16, "norm_topk_prob": false,
                      "intermediate_size": 5632, "shared_expert_intermediate_size": 5632, "qkv_bias": true})",
      .qkv_bias = {"qkv_bias"},
      .has_window_switch = true,
      .has_layer_types = true,
      .experts = {.width_key = "moe_intermediate_size",
                  .count_key = "num_experts",
                  .shared_width_key = "shared_expert_intermediate_size",
                  .renormalize = kNormTopkProb,
                  .among_dense_layers = true,
                  .routers = {kMlpRouter},
                  .forms = {kOneByOne, kFused}},
  };
}

// Its softmax over the chosen experts equals a renormalised softmax over all of them.
Family granite_moe() {
  return {
      .model_type = "granitemoe",
      .architecture = "GraniteMoeForCausalLM",
      .defaults = R"({"max_position_embeddings": 2048, "embedding_multiplier": 1, "attention_multiplier": 1,
                      "residual_multiplier": 1, "logits_scaling": 1})",
      .qkv_bias = kAttentionBias,
      .output_bias = kAttentionBias,
      .multipliers = true,
      .experts =
          {.width_key = "intermediate_size",
           .renormalize = kAlways,
           .routers = {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"},
           .forms = {{.gate = "block_sparse_moe.input_linear.weight", .down = "block_sparse_moe.output_linear.weight"},
                     {.gate = "block_sparse_moe.experts.gate_up_proj", .down = "block_sparse_moe.experts.down_proj"}}},
  };
}

Family mixtral() {
  return {
      .model_type = "mixtral",
      .architecture = "MixtralForCausalLM",
      .defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                      "rope_theta": 1e6})",
      .experts = {.width_key = "intermediate_size",
                  .count_key = "num_experts",
                  .renormalize = kAlways,
                  .routers = {"block_sparse_moe.gate.weight", kMlpRouter},
                  .forms = {{.gate = "block_sparse_moe.experts.{}.w1.weight",
                             .up = "block_sparse_moe.experts.{}.w3.weight",
                             .down = "block_sparse_moe.experts.{}.w2.weight"},
                            kFused}},
  };
}

Family olmoe() {
  return {
      .model_type = "olmoe",
      .architecture = "OlmoeForCausalLM",
      .defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "norm_topk_prob": false})",
      .head_norms = HeadNorms::kAcrossHeads,
      .qkv_bias = kAttentionBias,
      .output_bias = kAttentionBias,
      .experts = {.width_key = "intermediate_size",
                  .renormalize = kNormTopkProb,
                  .routers = {kMlpRouter},
                  .forms = {kOneByOne, kFused}},
  };
}

Family llama() {
  return {
      .model_type = "llama",
      .architecture = "LlamaForCausalLM",
      .defaults = R"({"max_position_embeddings": 2048})",
      .qkv_bias = kAttentionBias,
      .output_bias = kAttentionBias,
  };
}

Family qwen3() {
  return {
      .model_type = "qwen3",
      .architecture = "Qwen3ForCausalLM",
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128})",
      .head_norms = HeadNorms::kEachHead,
      .qkv_bias = kAttentionBias,
      .output_bias = kAttentionBias,
      .has_window_switch = true,
      .has_layer_types = true,
  };
}

Family qwen2() {
  return {
      .model_type = "qwen2",
      .architecture = "Qwen2ForCausalLM",
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})",
      .qkv_bias = kAlways,
      .has_window_switch = true,
      .has_layer_types = true,
  };
}

}  // namespace

const Family& find_family(std::string_view model_type) {
  static const std::vector<Family> families = {qwen3_moe(), qwen2_moe(), granite_moe(), mixtral(),
                                               olmoe(),     llama(),     qwen3(),       qwen2()};
  std::string known;
  for (const Family& family : families) {
    if (family.model_type == model_type) {
      return family;
    }
    known += std::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  throw Error(std::format("config.json: model_type \"{}\" is not supported; use a model of one of these types: {}",
                          model_type, known));
}

}  // namespace moebius
