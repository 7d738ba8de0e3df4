#include "model/drafters.h"

#include <algorithm>
#include <deque>
#include <format>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"
#include "model/locator.h"
#include "model/safetensors.h"
#include "model/weight_files.h"

namespace moebius {
namespace {

// The headers of a folder's weights.
struct OpenFolder {
  explicit OpenFolder(const std::filesystem::path& folder, std::string_view prefix = {}) {
    for (const std::filesystem::path& path : list_weight_files(folder)) {
      directory.add(files.emplace_back(path), prefix);
    }
  }

  std::deque<SafetensorsFile> files;
  Directory directory;
};

void locate_draft_tensors(Directory& directory, const ModelSpec& model) {
  Locator locator(directory, model);
  for (const Tensor& tensor : list_tensors(model)) {
    if (tensor.layer == model.own_layers() && locator.locate(tensor).empty()) {
      throw Error(std::format("the checkpoint has no tensor {}", weight_names(model, tensor).front().name));
    }
  }
}

void append_layer(ModelSpec& model, const Mixer& mixer) {
  model.layer_mixers.resize(model.layers++);
  model.add_layer_mixer(mixer);
}

// SpecForge counts a layer by its output, and Speculators by its input.
std::array<int, DraftLayer::kTaps> read_taps(const Config& config, int layers) {
  constexpr std::string_view kKey = "eagle_aux_hidden_state_layer_ids";
  const bool is_nested = !config.has(kKey) && config.has("eagle_config");
  const Config holder = is_nested ? config.section("eagle_config") : config;
  holder.require(R"({"use_aux_hidden_state": true})");
  const int shift = is_nested && holder.has(kKey) ? 1 : 0;
  const nlohmann::json ids = holder.has(kKey) ? holder.at(kKey) : nlohmann::json{2, layers / 2, layers - 3};
  const auto is_layer = [&](const nlohmann::json& id) {
    return id.is_number_integer() && id >= 1 - shift && id <= layers - shift;
  };
  if (!ids.is_array() || ids.size() != DraftLayer::kTaps || !std::ranges::all_of(ids, is_layer)) {
    throw Error(std::format("{} is {}, but must name three of the model's {} layers", holder.name_of(kKey), ids.dump(),
                            layers));
  }
  std::array<int, DraftLayer::kTaps> taps{};
  std::ranges::transform(ids, taps.begin(), [&](const nlohmann::json& id) { return id.get<int>() + shift; });
  std::ranges::sort(taps);
  return taps;
}

// Its layer is a dense model's, but for the width of attention's input.
ModelSpec read_eagle3_body(const nlohmann::json& file, const ModelSpec& target) {
  const nlohmann::json layer = file.value("transformer_layer_config", file);
  const Config config(layer);
  config.require(R"({"num_hidden_layers": 1})");
  const std::string type = config.text("model_type");
  config.expect(type == "llama" || type == "qwen3", "model_type", "llama or qwen3");
  const nlohmann::json overrides{{"architectures", nullptr}, {"auto_map", nullptr}, {"vocab_size", target.vocabulary}};
  ModelSpec body = parse_model_spec(layer.dump(), overrides.dump());
  config.expect(body.hidden == target.hidden, "hidden_size", std::format("the model's, {}", target.hidden));
  const Mixer& paged = target.paged_mixer();
  if (paged.kind != Mixer::Kind::kAttention || target.branch_scale != 1.0F) {
    throw Error(std::format("it is not supported for a model of type {}", target.family));
  }
  config.expect(body.mixers[0].kv_heads == paged.kv_heads, "num_key_value_heads",
                std::format("the model's, {}", paged.kv_heads));
  return body;
}

// The table has each token's distance from its place in the head.
void add_token_offsets(const FoundEntry& table, std::span<TokenId> tokens, int vocabulary) {
  const TensorSource::Entry& entry = *table.entry;
  std::vector<std::int64_t> offsets(tokens.size());
  if (entry.dtype != "I64" || entry.bytes != std::span(offsets).size_bytes()) {
    throw Error(std::format("tensor d2t must have {} integers of 64 bits, as draft_vocab_size says", tokens.size()));
  }
  table.file->read(entry.offset, std::as_writable_bytes(std::span(offsets)));
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (offsets[i] < -tokens[i] || offsets[i] >= vocabulary - tokens[i]) {
      throw Error(std::format("tensor d2t names a token outside the model's vocabulary of {}", vocabulary));
    }
    tokens[i] += static_cast<TokenId>(offsets[i]);
  }
}

void read_eagle3(ModelSpec& model, const std::filesystem::path& folder, bool uses_weights) {
  const nlohmann::json file = parse_json_object(read_text_file(folder / "config.json"), "config.json");
  const Config config(file);
  config.require(
      R"({"speculators_model_type": "eagle3", "norm_before_fc": false, "fc_norm": false, "norm_output": false,
                     "parallel_drafting": false, "quantization_config": null})");
  const ModelSpec body = read_eagle3_body(file, model);
  const bool is_speculators = config.has("transformer_layer_config");
  const std::string top = kDrafterFolderPrefix;
  DraftLayer draft{
      .kind = DraftLayer::Kind::kEagle3,
      .layer_prefix = top + "layers.0.",
      .input_name = top + "fc.weight",
      .final_norm_name = top + "norm.weight",
      .folder = std::filesystem::absolute(folder),
      .taps = read_taps(config, model.layers),
      .mlp_width = body.dense_width,
      .norm_epsilon = body.norm_epsilon,
      .norms_residual = config.has("norm_before_residual") ? config.flag("norm_before_residual") : is_speculators};
  draft.tokens.resize(config.has("draft_vocab_size") ? config.size("draft_vocab_size", model.vocabulary)
                                                     : model.vocabulary);
  config.expect(draft.tokens.size() % 8 == 0, "draft_vocab_size", "a multiple of 8");
  std::iota(draft.tokens.begin(), draft.tokens.end(), 0);

  std::optional<OpenFolder> weights;
  if (uses_weights) {
    const Directory& directory = weights.emplace(folder, top).directory;
    if (directory.find(top + "midlayer.hidden_norm.weight") != nullptr) {
      draft.layer_prefix = top + "midlayer.";
    }
    if (const FoundEntry* table = directory.find(top + "d2t")) {
      add_token_offsets(*table, draft.tokens, model.vocabulary);
    } else if (std::ssize(draft.tokens) < model.vocabulary) {
      throw Error("the checkpoint has no tensor d2t, which says which tokens its head scores");
    }
  }
  draft.hidden_norm_name = draft.layer_prefix + "hidden_norm.weight";
  model.draft = std::move(draft);
  append_layer(model, body.mixers[0]);
  model.formats.resize(model.formats.empty() ? 0 : model.layers * kRoles);
  if (weights) {
    locate_draft_tensors(weights->directory, model);
  }
}

}  // namespace

ModelSpec with_mtp_layer(ModelSpec model, const Config& stored, const Family& family) {
  const std::string_view count_key =
      family.mtp == Family::Mtp::kOwnModule ? "mtp_num_hidden_layers" : "num_nextn_predict_layers";
  if (family.mtp == Family::Mtp::kNone) {
    throw Error(std::format("Moebius runs none for a model of type {}", model.family));
  }
  if (stored.has(count_key) ? stored.count(count_key, kMaxLayers) == 0 : family.mtp == Family::Mtp::kFurtherLayer) {
    throw Error(std::format("config.json gives it none in {}", count_key));
  }
  if (family.mtp == Family::Mtp::kOwnModule) {
    model.draft = {.layer_prefix = "mtp.layers.0.",
                   .input_name = "mtp.fc.weight",
                   .embedding_norm_name = "mtp.pre_fc_norm_embedding.weight",
                   .hidden_norm_name = "mtp.pre_fc_norm_hidden.weight",
                   .final_norm_name = "mtp.norm.weight"};
  } else {
    const std::string layer = std::format("model.layers.{}.", stored.size("num_hidden_layers", kMaxLayers));
    model.draft = {.layer_prefix = layer,
                   .input_name = layer + "eh_proj.weight",
                   .embedding_norm_name = layer + "enorm.weight",
                   .hidden_norm_name = layer + "hnorm.weight",
                   .final_norm_name = layer + std::string(family.mtp_final_norm)};
  }
  model.draft.kind = DraftLayer::Kind::kMtp;
  append_layer(model, Mixer(model.paged_mixer()));
  return model;
}

void require_draft_tensors(const std::filesystem::path& folder, const ModelSpec& model) {
  OpenFolder weights(folder);
  locate_draft_tensors(weights.directory, model);
}

void add_eagle3_layer(ModelSpec& model, const std::filesystem::path& folder, bool uses_weights) {
  try {
    read_eagle3(model, folder, uses_weights);
  } catch (const Error& error) {
    throw Error(std::format("for the EAGLE-3 head in {}, {}", folder.string(), error.what()));
  }
}

}  // namespace moebius
