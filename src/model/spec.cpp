#include "model/spec.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"
#include "base/limits.h"
#include "model/config.h"
#include "model/family.h"
#include "model/quantized/assignment.h"
#include "model/quantized/settings.h"
#include "model/refusals.h"
#include "model/rope.h"
#include "model/weight_files.h"

namespace moebius {
namespace {

using nlohmann::json;

// Far beyond any real model, and small enough that no size computed from them overflows.
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 16;
constexpr int kMaxVocabulary = 1 << 22;

constexpr std::string_view kCommonDefaults =
    R"({"rms_norm_eps": 1e-6, "rope_theta": 10000, "tie_word_embeddings": false, "attention_bias": false})";

// Versions 4 and 5 of transformers name some things differently. Settling on one name before overrides are merged
// lets an override in either spelling win.
json with_one_spelling(json config, const Family& family) {
  if (config.contains("num_local_experts") &&
      (family.experts.count_key != "num_experts" || !config.contains("num_experts"))) {
    config["num_experts"] = config["num_local_experts"];
  }
  respell_rope(config);
  return config;
}

bool is_on(const Config& config, const Setting& setting) {
  return setting.key.empty() ? setting.fixed : config.flag(setting.key);
}

Mixer read_attention(const Config& config, const Family& family, int hidden) {
  Mixer mixer;
  mixer.query_heads = config.size("num_attention_heads", kMaxHeads);
  mixer.kv_heads =
      config.has("num_key_value_heads") ? config.size("num_key_value_heads", kMaxHeads) : mixer.query_heads;
  if (mixer.query_heads % mixer.kv_heads != 0) {
    throw Error(std::format("config.json: num_attention_heads is {}, but must be a multiple of num_key_value_heads, {}",
                            mixer.query_heads, mixer.kv_heads));
  }
  mixer.head_size = config.has("head_dim") ? config.size("head_dim", kMaxHidden) : hidden / mixer.query_heads;
  if (mixer.head_size != 64 && mixer.head_size != 128) {
    throw Error(
        std::format("config.json: the head size (head_dim) is {}, and only 64 and 128 are supported", mixer.head_size));
  }
  mixer.value_size = mixer.rope.size = mixer.head_size;
  mixer.scale = 1.0F / std::sqrt(static_cast<float>(mixer.head_size));
  mixer.head_norms = family.head_norms != HeadNorms::kNone;
  mixer.norms_span_heads = family.head_norms == HeadNorms::kAcrossHeads;
  mixer.qkv_bias = is_on(config, family.qkv_bias);
  mixer.output_bias = is_on(config, family.output_bias);
  return mixer;
}

std::vector<int> read_dense_layers(const Config& config, int layers) {
  constexpr std::string_view kList = "mlp_only_layers";
  const json listed = config.has(kList) ? config.at(kList) : json::array();
  config.expect(listed.is_array() && std::ranges::all_of(listed, &json::is_number_integer), kList,
                "a list of layer numbers");
  const int step = config.has("decoder_sparse_step") ? config.size("decoder_sparse_step", kMaxLayers) : 1;
  std::vector<int> dense;
  for (int layer = 0; layer < layers; ++layer) {
    if ((layer + 1) % step != 0 || std::find(listed.begin(), listed.end(), layer) != listed.end()) {
      dense.push_back(layer);
    }
  }
  return dense;
}

void read_feed_forward(const Config& config, const Family& family, ModelSpec& model) {
  const ExpertFamily& experts = family.experts;
  if (!experts.width_key.empty()) {
    model.experts = config.size("num_experts", kMaxExperts);
    model.experts_per_token = config.size("num_experts_per_tok", std::min(model.experts, kMaxExpertsPerToken));
    model.expert_width = config.size(experts.width_key, kMaxWidth);
    model.routing.renormalize = is_on(config, experts.renormalize);
  }
  if (!experts.shared_width_key.empty()) {
    model.shared_width = config.size(experts.shared_width_key, kMaxWidth);
    model.shared_gate = true;
  }
  if (experts.among_dense_layers) {
    model.dense_layers = read_dense_layers(config, model.layers);
  }
  if (model.expert_layers({0, model.layers}) < model.layers) {
    model.dense_width = config.size("intermediate_size", kMaxWidth);
  }
}

int count_stored_layers(const json& original) {
  int layers = 0;
  for (const char* key : {"num_hidden_layers", "num_nextn_predict_layers"}) {
    const json count = original.value(key, json());
    layers += count.is_number_unsigned() && count <= kMaxLayers ? count.get<int>() : 0;
  }
  return layers;
}

std::vector<TokenId> read_end_tokens(const json& ids) {
  std::vector<TokenId> tokens;
  for (const json& id : ids) {  // a lone number iterates as a list of one
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() > std::numeric_limits<TokenId>::max()) {
      throw Error(std::format("config.json: eos_token_id is {}, but must be a token id or a list of them", ids.dump()));
    }
    tokens.push_back(id.get<TokenId>());
  }
  return tokens;
}

// A misspelt override would otherwise do nothing, and say nothing.
void refuse_unknown(const json& overrides, const json& original, const Config& config) {
  for (const auto& [key, value] : overrides.items()) {
    const bool is_read_elsewhere =
        key == "model_type" || key == "num_local_experts" || key == "rope_parameters" || key == "rope_scaling";
    if (!value.is_null() && !is_read_elsewhere && !original.contains(key) && !config.was_asked(key)) {
      throw Error(std::format("--hf-overrides sets {}, which config.json does not have and this model does not use",
                              json(key).dump()));
    }
  }
}

// `folder` is empty if there is only the text.
ModelSpec make_spec(std::string_view config_text, const std::filesystem::path& folder, const ModelOptions& options) {
  const std::string& overrides = options.hf_overrides;
  const json original = parse_json_object(config_text, "config.json");
  const json patch = overrides.empty() ? json::object() : parse_json_object(overrides, "--hf-overrides");
  // The family comes first, since no remedy for anything else would help a model of an unknown one.
  const Family& family = find_family(Config(patch.contains("model_type") ? patch : original).text("model_type"));
  const json respelt_patch = with_one_spelling(patch, family);
  json values = with_one_spelling(original, family);
  values.merge_patch(respelt_patch);
  Config config(std::move(values));
  refuse_other_architectures(config, family);
  refuse_unsupported_settings(config);
  config.add_defaults(family.defaults);
  config.add_defaults(kCommonDefaults);

  ModelSpec model;
  model.family = family.model_type;
  model.layers = config.size("num_hidden_layers", kMaxLayers);
  model.stored_layers = count_stored_layers(original);
  model.hidden = config.size("hidden_size", kMaxHidden);
  config.expect(model.hidden % 64 == 0, "hidden_size", "a multiple of 64");
  model.vocabulary = config.size("vocab_size", kMaxVocabulary);
  model.max_positions = config.size("max_position_embeddings", kMaxPositions);
  model.norm_epsilon = config.factor("rms_norm_eps");
  model.tied_embeddings = config.flag("tie_word_embeddings");

  Mixer mixer = read_attention(config, family, model.hidden);
  read_feed_forward(config, family, model);
  if (family.multipliers) {
    model.embedding_scale = config.factor("embedding_multiplier");
    mixer.scale = config.factor("attention_multiplier");
    model.branch_scale = config.factor("residual_multiplier");
    model.logit_scale = 1.0F / config.factor("logits_scaling");
  }
  read_rope(config, respelt_patch, mixer, model.max_positions);
  model.mixers = {mixer};
  refuse_windows(config, family, model.max_positions);
  if (config.has("eos_token_id")) {
    model.end_tokens = read_end_tokens(config.at("eos_token_id"));
  }
  const bool is_dropped = patch.contains("quantization_config") && patch["quantization_config"].is_null();
  const Quantization quantization = is_dropped ? Quantization{} : read_quantization(config, folder);
  refuse_unknown(patch, original, config);
  assign_formats(model, quantization, folder, options);
  return model;
}

}  // namespace

void ModelSpec::add_layer_mixer(const Mixer& mixer) {
  layer_mixers.push_back(static_cast<int>(std::ranges::find(mixers, mixer) - mixers.begin()));
  if (layer_mixers.back() == std::ssize(mixers)) {
    mixers.push_back(mixer);
  }
}

const Mixer& ModelSpec::paged_mixer() const { return *std::ranges::find(mixers, false, &Mixer::has_state); }

bool ModelSpec::has_states() const { return std::ranges::any_of(mixers, &Mixer::has_state); }

bool ModelSpec::has_experts(int layer) const { return experts > 0 && !std::ranges::binary_search(dense_layers, layer); }

int ModelSpec::expert_layers(Range among) const {
  int count = 0;
  for (int layer = among.first; layer < among.end(); ++layer) {
    count += has_experts(layer) ? 1 : 0;
  }
  return count;
}

ModelSpec parse_model_spec(std::string_view config, std::string_view overrides) {
  return make_spec(config, {}, {.hf_overrides = std::string(overrides)});
}

ModelSpec read_model_spec(const std::filesystem::path& folder, const ModelOptions& options) {
  if (!is_present(folder / "config.json")) {
    refuse_adapter(folder);
  }
  return make_spec(read_text_file(folder / "config.json"), folder, options);
}

}  // namespace moebius
