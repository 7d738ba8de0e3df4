// The configs of the dialects that have only floating-point codes: fp8, mxfp4 and modelopt.
#include <algorithm>
#include <format>
#include <map>
#include <utility>

#include "model/extras.h"
#include "model/quantized/settings.h"

namespace moebius {
namespace {

// ModelOpt's name for a format, at the top or for one module.
Format read_algorithm(const Config& settings) {
  const std::string algorithm = read_word(
      settings, "quant_algo",
      {"none", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4"});
  if (algorithm == "fp8_pb_wo") {
    const int side = settings.has("group_size") ? read_group(settings, "group_size") : 128;
    settings.expect(side == 128, "group_size", "128");
    return {Encoding::kFp8Block, side};
  }
  if (algorithm.ends_with("fp4")) {
    const Format format = algorithm.ends_with("nvfp4") ? Format{Encoding::kNvfp4, 16} : Format{Encoding::kMxfp4, 32};
    settings.refuse_unless("group_size", format.group, "FP4 in groups of another size");
    return format;
  }
  if (algorithm == "none") {
    return {};
  }
  return {.encoding = algorithm == "fp8" ? Encoding::kFp8Tensor : Encoding::kFp8Channel, .fp8_inputs = true};
}

Format read_module_format(const Config& modules, const std::string& name) {
  try {
    const Config module = modules.section(name);
    const Format format = read_algorithm(module);
    refuse_other_keys(module, "group_size");
    if (format.is_quantized() && (name.ends_with("conv1d") || name.ends_with("embed_tokens"))) {
      throw Error(std::format("{} is quantized, which is not supported for a convolution or an embedding",
                              modules.name_of(name)));
    }
    return format;
  } catch (const Error&) {
    if (!is_extra_module(name)) {
      throw;
    }
    return {};  // its tensors are refused if they are ever read
  }
}

void add_mixed_rules(const Config& modules, std::vector<FormatRule>& rules) {
  std::map<Encoding, std::pair<Format, std::vector<std::string>>> by_encoding;
  for (const std::string& name : modules.keys()) {
    const Format format = read_module_format(modules, name);
    by_encoding[format.encoding].first = format;
    by_encoding[format.encoding].second.push_back(name);
  }
  for (const auto& [encoding, named] : by_encoding) {
    rules.push_back({match_parts(named.second), named.first});
  }
}

}  // namespace

Quantization read_fp8(const Config& settings) {
  read_word(settings, "fmt", {"e4m3", "float8_e4m3fn"});
  read_word(settings, "activation_scheme", {"dynamic", "static"});
  read_word(settings, "scale_fmt", {"float", "ue8m0"});
  Format format{.encoding = Encoding::kFp8Tensor, .fp8_inputs = true};
  if (settings.has("weight_block_size")) {
    format = {Encoding::kFp8Block, read_block(settings, "weight_block_size"), true};
  }
  Quantization quantization{{Dialect::Method::kFp8},
                            {{match_parts(settings.texts("modules_to_not_convert"))},
                             {match_parts(settings.texts("ignored_layers"))},
                             {is_projection, format}}};
  refuse_other_keys(settings,
                    "dequantize modules_to_convert weight_per_tensor act_per_tensor kv_cache_scheme "
                    "packed_modules_mapping");
  return quantization;
}

Quantization read_mxfp4(const Config& settings) {
  Quantization quantization{
      {Dialect::Method::kMxfp4},
      {{match_parts(settings.texts("modules_to_not_convert"))}, {is_routed_expert, {Encoding::kMxfp4, 32}}}};
  refuse_other_keys(settings, "dequantize");
  return quantization;
}

// Its config_groups only repeat quant_algo, in compressed-tensors' words.
Quantization read_modelopt(const Config& settings) {
  Quantization quantization{
      {Dialect::Method::kModelOpt},
      {{match_parts(settings.texts("exclude_modules"))}, {match_parts(settings.texts("ignore"))}}};
  if (settings.has("quant_algo") && settings.at("quant_algo") == "MIXED_PRECISION") {
    add_mixed_rules(settings.section("quantized_layers"), quantization.rules);
  } else {
    quantization.rules.push_back({match_any({is_projection, is_head}), read_algorithm(settings)});
  }
  settings.refuse_unless("has_zero_point", false, "a zero point");
  settings.refuse_unless("pre_quant_scale", false, "scaling the inputs first");
  refuse_other_keys(settings,
                    "config_groups group_size producer quant_library packed_modules_mapping kv_cache_scheme "
                    "kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version "
                    "kv_cache_deployment_supported");
  return quantization;
}

}  // namespace moebius
