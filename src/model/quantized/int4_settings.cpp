// The configs of AWQ and GPTQ, which transformers reads with one class, and so have each other's keys.
#include <algorithm>
#include <format>
#include <utility>

#include "model/quantized/settings.h"

namespace moebius {
namespace {

// How the weights were found, and which kernel to run them with, as transformers, GPTQModel and AutoRound note it.
constexpr std::string_view kInt4Notes =
    "act_data_type act_dynamic act_group_aware act_group_size act_sym amp autoround_version backend batch_size "
    "block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent dataset do_fuse enable_full_range "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config fuse_max_seq_len "
    "gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr max_input_length meta method minmax_lr "
    "model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block modules_to_fuse mse "
    "nsamples pack_impl pad_token_id provider scale_dtype seqlen static_groups to_quant_block_names tokenizer "
    "true_sequential use_cuda_fp16 use_exllama disable_exllama";

bool flag_or(const Config& settings, std::string_view key, bool otherwise) {
  return settings.has(key) ? settings.flag(key) : otherwise;
}

// `format` has the defaults.
Format read_int4(const Config& settings, Format format, std::string_view symmetry_key) {
  for (const char* key : {"bits", "w_bit"}) {
    settings.refuse_unless(key, 4, "an integer of other than 4 bits");
  }
  for (const char* key : {"group_size", "q_group_size"}) {
    format.group = settings.has(key) ? read_group(settings, key) : format.group;
  }
  if (settings.has(symmetry_key)) {
    format.encoding =
        settings.flag(symmetry_key) == (symmetry_key == "sym") ? Encoding::kInt4Fp16 : Encoding::kInt4Wide;
  }
  // With static groups, or only one, the order in which columns were rounded leaves no trace.
  if (!flag_or(settings, "static_groups", false) && format.group != 0) {
    settings.refuse_unless("desc_act", false, "scattering a group's columns (act-order)");
  }
  settings.expect(!settings.has("act_bits") || settings.at("act_bits") == 16 || settings.at("act_bits") == 32,
                  "act_bits", "16 or 32, since integer activations are not supported");
  read_word(settings, "pack_dtype", {"int32"});
  read_word(settings, "data_type", {"int"});
  settings.refuse_unless("is_marlin_format", false, "Marlin's packing");
  return format;
}

// A key is a regular expression: after "-:" for modules to leave out, and otherwise for those with other settings.
void add_dynamic_rules(const Config& dynamic, const Format& usual, std::vector<FormatRule>& rules) {
  std::vector<FormatRule> changed;
  for (const std::string& key : dynamic.keys()) {
    const bool leaves_out = key.starts_with("-:");
    ModuleMatcher matches =
        match_expression(key.substr(leaves_out || key.starts_with("+:") ? 2 : 0), dynamic.name_of(key));
    if (leaves_out) {
      rules.push_back({std::move(matches)});
      continue;
    }
    const Config settings = dynamic.section(key);
    if (settings.has("bits") && settings.at("bits") == 16) {
      rules.push_back({std::move(matches)});
      continue;
    }
    changed.push_back({std::move(matches), read_int4(settings, usual, "sym")});
    refuse_other_keys(settings, std::format("desc_act {}", kInt4Notes));
  }
  rules.insert(rules.end(), changed.begin(), changed.end());
}

// A list of lists.
ModuleMatcher read_listed_modules(const Config& settings) {
  constexpr std::string_view kKey = "modules_in_block_to_quantize";
  if (!settings.has(kKey)) {
    return is_projection;
  }
  std::vector<std::string> names;
  for (const nlohmann::json& name : settings.at(kKey).flatten()) {
    settings.expect(name.is_string() || name.is_null(), kKey, "lists of modules' names");
    names.push_back(name.is_null() ? "" : name.get<std::string>());
  }
  return match_parts(names);
}

Quantization read_int4_rules(const Config& settings, Dialect::Method method, const Format& format) {
  Quantization quantization{{method}, {{match_parts(settings.texts("modules_to_not_convert"))}}};
  std::vector<FormatRule>& rules = quantization.rules;
  if (!flag_or(settings, "lm_head", false)) {
    rules.push_back({is_head});
  }
  if (settings.has("dynamic")) {
    add_dynamic_rules(settings.section("dynamic"), format, rules);
  }
  rules.push_back({match_any({read_listed_modules(settings), is_head}), format});
  refuse_other_keys(settings, std::format("desc_act sym {}", kInt4Notes));
  return quantization;
}

}  // namespace

Quantization read_awq(const Config& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    read_word(settings, key, {"gemm"});
  }
  settings.expect(!settings.has("backend") || settings.at("backend") != "llm-awq", "backend",
                  "another, since llm-awq's packing is not supported");
  return read_int4_rules(settings, Dialect::Method::kAwq,
                         read_int4(settings, {Encoding::kInt4Wide, 128}, "zero_point"));
}

Quantization read_gptq(const Config& settings) {
  const std::string format = read_word(settings, "format", {"gptq", "gptq_v2"});
  const std::string older_key = read_word(settings, "checkpoint_format", {"gptq", "gptq_v2"});
  settings.expect(!settings.has("format") || !settings.has("checkpoint_format") || format == older_key, "format",
                  "the same as checkpoint_format");
  const bool is_v2 = format == "gptq_v2" || older_key == "gptq_v2";
  return read_int4_rules(settings, is_v2 ? Dialect::Method::kGptqV2 : Dialect::Method::kGptq,
                         read_int4(settings, {Encoding::kInt4Fp16, 128}, "sym"));
}

}  // namespace moebius
