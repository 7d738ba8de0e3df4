// The config of compressed-tensors: groups of modules, each with a scheme for its weights and one for its inputs.
#include <algorithm>
#include <format>
#include <utility>

#include "model/quantized/settings.h"

namespace moebius {
namespace {

constexpr std::string_view kObserverKeys = "observer observer_kwargs scale_dtype zp_dtype";

// A list of targets, apart by kind. The library prefers a name to an expression, and that to a class.
struct Targets {
  ModuleMatcher names;
  ModuleMatcher expressions;
  ModuleMatcher classes;
};

Targets read_targets(const Config& settings, std::string_view key) {
  std::vector<std::string> names;
  std::vector<ModuleMatcher> expressions;
  std::vector<ModuleMatcher> classes;
  for (const std::string& target : settings.texts(key)) {
    if (target.starts_with("re:")) {
      expressions.push_back(match_expression(target.substr(3), settings.name_of(key)));
    } else if (target == "Linear") {
      classes.push_back(match_any({is_projection, is_head}));
    } else if (target.ends_with("Experts") || target == "FusedMoE") {
      classes.emplace_back(is_routed_expert);
    } else {
      names.push_back(target);
    }
  }
  return {match_parts(names), match_any(std::move(expressions)), match_any(std::move(classes))};
}

Format read_fp8_weights(const Config& weights) {
  const std::string strategy = read_word(weights, "strategy", {"tensor", "channel", "block"});
  if (strategy == "block") {
    return {Encoding::kFp8Block, read_block(weights, "block_structure")};
  }
  weights.refuse_unless("group_size", -1, "FP8 in groups");
  const bool by_channel = strategy == "channel" || (!weights.has("strategy") && weights.has("group_size"));
  return {by_channel ? Encoding::kFp8Channel : Encoding::kFp8Tensor};
}

Format read_weight_scheme(const Config& weights, Encoding int4, Dialect& dialect) {
  const bool is_float = read_word(weights, "type", {"int", "float"}) == "float";
  const nlohmann::json& bits = weights.at("num_bits");
  weights.expect(bits == 4 || (is_float && bits == 8), "num_bits",
                 is_float ? "4 or 8" : "4, since no other integers are supported");
  weights.refuse_unless("dynamic", false, "quantizing weights anew in each step");
  if (weights.has("actorder") && weights.at("actorder") != false) {
    read_word(weights, "actorder", {"weight", "static"});
  }
  Format format;
  if (!is_float) {
    const bool by_channel = read_word(weights, "strategy", {"group", "channel"}) == "channel";
    const bool is_symmetric = !weights.has("symmetric") || weights.flag("symmetric");
    dialect.zero_points = dialect.zero_points || !is_symmetric;
    format = {is_symmetric ? int4 : Encoding::kInt4Wide, by_channel ? 0 : read_group(weights, "group_size")};
  } else if (bits == 8) {
    format = read_fp8_weights(weights);
  } else {
    const bool is_mx = read_word(weights, "strategy", {"group", "tensor_group"}) == "group";
    format = is_mx ? Format{Encoding::kMxfp4, 32} : Format{Encoding::kNvfp4, 16};
    weights.expect(weights.at("group_size") == format.group, "group_size", is_mx ? "32 in MXFP4" : "16 in NVFP4");
  }
  if (is_float) {
    weights.refuse_unless("symmetric", true, "a zero point for floating-point codes");
  }
  refuse_other_keys(weights, std::format("group_size {}", kObserverKeys));
  return format;
}

// Whether they are FP8. However they were to be scaled, kernels scale them by token and group.
bool read_input_scheme(const Config& inputs) {
  inputs.expect(inputs.at("type") == "float", "type", "\"float\", since integer activations are not supported");
  inputs.expect(inputs.at("num_bits") == 4 || inputs.at("num_bits") == 8, "num_bits", "4 or 8");
  refuse_other_keys(inputs,
                    std::format("actorder block_structure dynamic group_size strategy symmetric {}", kObserverKeys));
  return inputs.at("num_bits") == 8;
}

// How the codes are packed follows from their type, in these.
void require_known_packing(const Config& settings, bool has_weights) {
  if (has_weights || !settings.has("format") || settings.at("format") != "dense") {
    read_word(settings, "format",
              {"float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
               "mixed-precision"});
  }
}

Format read_config_group(const Config& group, Encoding int4, Dialect& dialect) {
  Format format = group.has("weights") ? read_weight_scheme(group.section("weights"), int4, dialect) : Format{};
  const bool fp8_inputs = group.has("input_activations") && read_input_scheme(group.section("input_activations"));
  format.fp8_inputs = fp8_inputs && traits_of(format.encoding).element == Element::kFp8;
  group.refuse_unless("output_activations", nullptr, "quantizing outputs");
  group.expect(std::ranges::count(group.texts("targets"), "Embedding") == 0, "targets",
               "without Embedding, since a quantized embedding is not supported");
  require_known_packing(group, format.is_quantized());
  refuse_other_keys(group, "");
  return format;
}

}  // namespace

Quantization read_compressed_tensors(const Config& settings, Encoding int4) {
  settings.refuse_unless("transform_config", nlohmann::json::object(), "transforming weights and activations");
  if (settings.has("sparsity_config") && !settings.at("sparsity_config").empty()) {
    read_word(settings.section("sparsity_config"), "format", {"dense"});  // which only counts the zeros
  }
  const Targets ignored = read_targets(settings, "ignore");
  Quantization quantization{{Dialect::Method::kCompressedTensors},
                            {{match_any({ignored.names, ignored.expressions, ignored.classes})}}};
  std::vector<std::pair<Targets, Format>> schemes;
  const Config groups =
      settings.has("config_groups") ? settings.section("config_groups") : Config(nlohmann::json::object());
  for (const std::string& name : groups.keys()) {
    const Config group = groups.section(name);
    if (const Format format = read_config_group(group, int4, quantization.dialect); format.is_quantized()) {
      schemes.emplace_back(read_targets(group, "targets"), format);
    }
  }
  for (const auto kind : {&Targets::names, &Targets::expressions, &Targets::classes}) {
    for (const auto& [targets, format] : schemes) {
      quantization.rules.push_back({targets.*kind, format});
    }
  }
  require_known_packing(settings, !schemes.empty());
  refuse_other_keys(settings,
                    "version quantization_status global_compression_ratio kv_cache_scheme provider dequantize "
                    "run_compressed use_optimized_inference packed_modules_mapping");
  return quantization;
}

}  // namespace moebius
