#include "model/spec.h"

#include <gmock/gmock.h>

#include <array>
#include <string>

#include "base/error.h"
#include "model/architecture.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// As published, in the spellings of transformers 4.
constexpr std::string_view kQwen3 = R"({
  "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936, "head_dim": 128,
  "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 40960, "hidden_act": "silu",
  "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144,
  "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": [], "attention_bias": false,
  "rope_theta": 1000000.0, "rope_scaling": null, "sliding_window": null, "use_sliding_window": false,
  "eos_token_id": 151645, "torch_dtype": "bfloat16"})";

// In those of transformers 5.
constexpr std::string_view kGranite = R"({
  "model_type": "granitemoe", "num_hidden_layers": 24, "hidden_size": 1024, "vocab_size": 49155,
  "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
  "intermediate_size": 512, "rope_parameters": {"rope_type": "default", "rope_theta": 1500000.0},
  "embedding_multiplier": 12, "attention_multiplier": 0.015625, "residual_multiplier": 0.22, "logits_scaling": 6.0,
  "tie_word_embeddings": true, "eos_token_id": [0, 7], "dtype": "bfloat16"})";

std::vector<float> frequencies_of(const ModelSpec& model) { return rope_frequencies(model.mixer(0).rope); }

TEST(Spec, ReadsQwen3) {
  const ModelSpec model = parse_model_spec(kQwen3);
  EXPECT_EQ(model.mixer(0).head_size, 128);  // not hidden / heads
  EXPECT_EQ(model.experts, 128);
  EXPECT_EQ(model.expert_width, 768);
  EXPECT_EQ(model.mixer(0).rope.base, 1e6);
  EXPECT_TRUE(model.mixer(0).head_norms);
  EXPECT_TRUE(model.routing.renormalize);
  EXPECT_FALSE(model.tied_embeddings);
  EXPECT_FLOAT_EQ(model.mixer(0).scale, 0.088388348F);
  EXPECT_THAT(model.end_tokens, ElementsAre(151645));
}

TEST(Spec, ReadsGranite) {
  const ModelSpec model = parse_model_spec(kGranite);
  EXPECT_EQ(model.mixer(0).head_size, 64);
  EXPECT_EQ(model.experts, 32);
  EXPECT_EQ(model.expert_width, 512);
  EXPECT_EQ(model.mixer(0).rope.base, 1.5e6);
  EXPECT_FALSE(model.mixer(0).head_norms);
  EXPECT_TRUE(model.routing.renormalize);
  EXPECT_TRUE(model.tied_embeddings);
  EXPECT_EQ(model.embedding_scale, 12.0F);
  EXPECT_EQ(model.mixer(0).scale, 0.015625F);
  EXPECT_EQ(model.branch_scale, 0.22F);
  EXPECT_FLOAT_EQ(model.logit_scale, 1.0F / 6);
  EXPECT_THAT(model.end_tokens, ElementsAre(0, 7));
}

TEST(Spec, AbsentKeysMeanWhatTheyDoInTransformers) {
  const ModelSpec qwen = parse_model_spec(kQwen3, R"({"norm_topk_prob": null, "rope_theta": null})");
  EXPECT_FALSE(qwen.routing.renormalize);
  EXPECT_EQ(qwen.mixer(0).rope.base, 1e4);
  EXPECT_EQ(parse_model_spec(kGranite, R"({"num_key_value_heads": null})").mixer(0).kv_heads, 16);
}

TEST(Spec, OverridesWinInEitherSpelling) {
  EXPECT_EQ(parse_model_spec(kQwen3, R"({"num_hidden_layers": 6})").layers, 6);
  EXPECT_EQ(parse_model_spec(kQwen3, R"({"num_local_experts": 16})").experts, 16);
  EXPECT_EQ(parse_model_spec(kGranite, R"({"num_experts": 16})").experts, 16);
  EXPECT_EQ(parse_model_spec(kQwen3, R"({"rope_parameters": {"rope_theta": 500}})").mixer(0).rope.base, 500);
  EXPECT_EQ(parse_model_spec(kGranite, R"({"rope_theta": 500})").mixer(0).rope.base, 500);
}

TEST(Spec, AnOverrideCanSwitchRopeScalingOff) {
  std::string scaled(kQwen3);
  scaled.replace(scaled.find("null"), 4, R"({"type": "yarn", "factor": 4.0})");
  EXPECT_NE(frequencies_of(parse_model_spec(scaled)), frequencies_of(parse_model_spec(kQwen3)));
  EXPECT_EQ(frequencies_of(parse_model_spec(scaled, R"({"rope_scaling": null})")),
            frequencies_of(parse_model_spec(kQwen3)));
}

TEST(Spec, DenseLayersComeFromBothKeys) {
  const ModelSpec model =
      parse_model_spec(kQwen3, R"({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3, 40]})");
  EXPECT_THAT(model.dense_layers, ElementsAre(0, 2, 3, 4));
  EXPECT_EQ(model.expert_layers({0, 5}), 1);
  EXPECT_EQ(model.mlp_width(0), 6144);
  EXPECT_EQ(model.mlp_width(1), 0);
  EXPECT_EQ(parse_model_spec(kQwen3).dense_width, 0);
}

TEST(Spec, AWindowIsRefusedOnlyIfARequestCanOutgrowIt) {
  EXPECT_NO_THROW(parse_model_spec(kQwen3, R"({"sliding_window": 4096})"));
  EXPECT_NO_THROW(parse_model_spec(kQwen3, R"({"use_sliding_window": true, "sliding_window": 131072})"));
  EXPECT_THAT([] { parse_model_spec(kQwen3, R"({"model_type": "mixtral", "sliding_window": 4096})"); },
              ThrowsMessage<Error>(HasSubstr(R"(--hf-overrides '{"max_position_embeddings": 4096}')")));
  EXPECT_NO_THROW(parse_model_spec(
      kQwen3, R"({"model_type": "mixtral", "sliding_window": 4096, "max_position_embeddings": 4096})"));
}

TEST(Spec, RefusesByName) {
  const std::string deep = R"({"a": )" + std::string(100'000, '[') + std::string(100'000, ']') + "}";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model_type": "gpt2"})", "llama, mimo_v2_flash, minimax_m2"},
      {R"({"model_type": "deepseek_v4", "kv_lora_rank": 512, "quantization_config": {}})", "\"deepseek_v4\" is not"},
      {R"({"kv_lora_rank": 512})", "latent attention"},
      {R"({"head_dim": 96, "quantization_config": {}})", "head_dim"},
      {R"({"architectures": ["Qwen3MoeForSequenceClassification"]})", "only Qwen3MoeForCausalLM is"},
      {R"({"architectures": ["Qwen3ForCausalLM"]})", "architectures"},
      {R"({"auto_map": {"AutoModelForCausalLM": "own.Model"}})", "auto_map"},
      {R"({"transformers_weights": "other.safetensors"})", "transformers_weights"},
      {R"({"configuration_files": ["config.4.0.0.json"]})", "configuration_files"},
      {R"({"attention_chunk_size": 8192})", "attention_chunk_size"},
      {R"({"rope_scaling": {"factor": 4}})", "\"factor\" but no rope_type"},
      {R"({"rope_parameters": {"original_max_position_embeddings": 64}})", "no rope_type"},
      {R"({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fats": 8}})", "sets \"beta_fats\""},
      {R"({"quantization_config": {"quant_method": "bitsandbytes"}})", "quantization_config.quant_method"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "\"dynamic\", and RoPE scaling"},
      {R"({"rope_parameters": {"rope_type": "longrope"}})", "\"longrope\", and RoPE scaling"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "has no factor"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "for all layers"},
      {R"({"rope_scaling": "yarn"})", "rope_scaling"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"use_sliding_window": true, "sliding_window": 4096})", "use_sliding_window"},
      {R"({"layer_types": ["full_attention", "sliding_attention"]})", "sliding_attention"},
      {R"({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.9}})", "attn_factor"},
      {R"({"dual_chunk_attention_config": {"chunk_size": 262144}})", "dual_chunk_attention_config"},
      {R"({"clip_qkv": 8})", "clip_qkv"},
      {R"({"is_causal": false})", "is_causal"},
      {R"({"mlp_bias": true})", "mlp_bias"},
      {R"({"per_layer_config": {"0": {"head_dim": 64}}})", "per_layer_config"},
      {R"({"mlp_only_layers": 0})", "mlp_only_layers"},
      {R"({"decoder_sparse_step": 0})", "decoder_sparse_step"},
      {R"({"hidden_act": "gelu"})", "hidden_act"},
      {R"({"head_dim": 96})", "head_dim"},
      {R"({"hidden_size": 2000})", "multiple of 64"},
      {R"({"hidden_size": 32768})", "hidden_size"},
      {R"({"num_experts": 513})", "num_experts"},
      {R"({"num_experts": 4})", "num_experts_per_tok"},
      {R"({"num_experts_per_tok": 17})", "num_experts_per_tok"},
      {R"({"num_key_value_heads": 5})", "num_key_value_heads"},
      {R"({"num_hidden_layers": 0})", "num_hidden_layers"},
      {R"({"num_hidden_layers": -1})", "num_hidden_layers"},
      {R"({"num_hidden_layers": 18446744073709551615})", "num_hidden_layers"},
      {R"({"num_hidden_layers": "2"})", "num_hidden_layers"},
      {R"({"vocab_size": null})", "has no vocab_size"},
      {R"({"rms_norm_eps": 1e999})", "--hf-overrides"},
      {R"({"rope_theta": 0})", "rope_theta"},
      {R"({"tie_word_embeddings": 1})", "tie_word_embeddings"},
      {R"({"eos_token_id": [1, "x"]})", "eos_token_id"},
      {R"({"eos_token_id": 18446744073709551615})", "eos_token_id"},
      {R"({"num_hiden_layers": 6})", "--hf-overrides sets \"num_hiden_layers\""},
      {"[]", "--hf-overrides must be a JSON object"},
      {"{", "--hf-overrides is not valid JSON"},
      {deep, "nested"},
  };
  for (const auto& [overrides, message] : cases) {
    EXPECT_THAT([&] { parse_model_spec(kQwen3, overrides); }, ThrowsMessage<Error>(HasSubstr(message))) << message;
  }
}

// kGranite with more settings, which win over its own.
std::string granite_with(const std::string& settings) {
  return std::string(kGranite.substr(0, kGranite.size() - 1)) + ", " + settings + "}";
}

TEST(Spec, RefusesWhatOnlyAFileCanSay) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("is_causal": null)", "is_causal is null"},
      {R"("logits_scaling": null)", "logits_scaling is null"},
      {R"("rope_parameters": {"rope_theta": null})", "rope_theta is null"},
      {R"("rope_parameters": {"rope_type": "yarn", "factor": 2, "truncate": null})", "truncate is null"},
      {R"("rope_scaling": {"rope_type": "yarn", "factor": 2})", "rope_scaling hides rope_parameters"},
  };
  for (const auto& [settings, message] : cases) {
    EXPECT_THAT([&] { parse_model_spec(granite_with(settings)); }, ThrowsMessage<Error>(HasSubstr(message))) << message;
  }
}

TEST(Spec, AnOverrideOfRopeMustTakeEffect) {
  EXPECT_THAT([] { parse_model_spec(kGranite, R"({"rope_scaling": {"factor": 4}})"); },
              ThrowsMessage<Error>(HasSubstr(R"(sets "factor" in rope_scaling)")));
  const ModelSpec scaled = parse_model_spec(kGranite, R"({"rope_scaling": {"type": "linear", "factor": 4}})");
  EXPECT_EQ(scaled.mixer(0).rope.scaling.factor, 4);
  EXPECT_EQ(scaled.mixer(0).rope.base, 1.5e6);
}

TEST(Spec, AcceptsWhatFineTuningLeavesBehind) {
  for (const char* settings :
       {R"("architectures": ["FSDPGraniteMoeForCausalLM"])", R"("architectures": ["GraniteMoEForCausalLM"])",
        R"("architectures": [])", R"("auto_map": {"AutoTokenizer": ["own.Tokenizer", null]})", R"("num_experts": 3)",
        R"("unsloth_version": "1", "_name_or_path": "x", "use_cache": false, "quantization_config": null)"}) {
    EXPECT_NO_THROW(require_same_architecture(parse_model_spec(granite_with(settings)), parse_model_spec(kGranite)))
        << settings;
  }
  EXPECT_NO_THROW(parse_model_spec(granite_with(R"("architectures": ["Own"], "auto_map": {"AutoConfig": "own.Own"})"),
                                   R"({"architectures": null, "auto_map": null})"));
}

TEST(Spec, RopeFrequenciesFallFromOne) {
  const std::vector<float> frequencies = frequencies_of(parse_model_spec(kQwen3));
  ASSERT_EQ(frequencies.size(), 64);
  EXPECT_EQ(frequencies[0], 1.0F);
  EXPECT_FLOAT_EQ(frequencies[32], 1e-3F);
}

// The figures are those of transformers' ROPE_INIT_FUNCTIONS.
TEST(Spec, ScaledRopeAgreesWithTransformers) {
  struct Case {
    std::string scaling;
    std::array<float, 4> frequencies;  // of the pairs 0, 27, 34 and 63
    float gain;
    int max_positions;
  };
  const std::vector<Case> cases = {
      {R"({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768})",
       {1.0F, 0.0024234224F, 0.00033424055F, 3.1023444e-07F},
       1.1386294F,
       131072},
      {R"({"type": "yarn", "factor": 2, "truncate": false, "beta_fast": 24, "beta_slow": 2, "attention_factor": 1.5})",
       {1.0F, 0.0028100931F, 0.00042266841F, 6.2046888e-07F},
       1.5F,
       81920},
      {R"({"type": "yarn", "factor": 8, "mscale": 1, "mscale_all_dim": 0.7,
           "original_max_position_embeddings": 4096})",
       {1.0F, 0.00094003777F, 8.1172708e-05F, 1.5511722e-07F},
       1.0544565F,
       40960},
      {R"({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
           "original_max_position_embeddings": 8192})",
       {1.0F, 0.0028025846F, 8.1172708e-05F, 1.5511722e-07F},
       1.0F,
       40960},
      {R"({"type": "linear", "factor": 2})", {0.5F, 0.0014713636F, 0.00032469083F, 6.2046888e-07F}, 1.0F, 40960},
  };
  for (const Case& expected : cases) {
    SCOPED_TRACE(expected.scaling);
    const ModelSpec model = parse_model_spec(kQwen3, R"({"rope_scaling": )" + expected.scaling + "}");
    const std::vector<float> all = frequencies_of(model);
    EXPECT_THAT((std::array{all[0], all[27], all[34], all[63]}),
                testing::Pointwise(testing::FloatEq(), expected.frequencies));
    EXPECT_FLOAT_EQ(model.mixer(0).scale, 0.088388348F * expected.gain * expected.gain);
    EXPECT_EQ(model.max_positions, expected.max_positions);
  }
}

}  // namespace
}  // namespace moebius
