#include "frontend/model/generation_config.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <format>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"

namespace moebius {
namespace {

struct LackedSetting {
  std::string_view name;
  std::optional<double> off;  // the number that does nothing, as do null, false and an empty list
  bool needs_sampling = false;
};

constexpr auto kLackedSettings = std::to_array<LackedSetting>({
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"dola_layers"},
    {"constraints"},
    {"force_words_ids"},
    {"guidance_scale", 1},
    {"token_healing"},
    {"watermarking_config"},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"stop_strings"},
    {"bad_words_ids"},
    {"sequence_bias"},
    {"suppress_tokens"},
    {"begin_suppress_tokens"},
    {"forced_bos_token_id"},
    {"forced_eos_token_id"},
    {"exponential_decay_length_penalty"},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"top_h", std::nullopt, true},
    {"typical_p", 1, true},
    {"epsilon_cutoff", 0, true},
    {"eta_cutoff", 0, true},
});

bool is_off(const Json& value, const LackedSetting& setting) {
  switch (kind_of(value)) {
    case JsonKind::kNumber:
      return number_of(value) == setting.off;
    case JsonKind::kBoolean:
      return !boolean_of(value);
    case JsonKind::kList:
      return size_of(value) == 0;
    default:
      return false;
  }
}

void refuse_lacked_settings(const RequestFields& fields, const Json& overrides) {
  for (const LackedSetting& setting : kLackedSettings) {
    const Json* value = fields.find(setting.name);
    const Json* overruling = member_of(overrides, setting.name);
    if (value == nullptr || is_off(*value, setting) || (setting.needs_sampling && !fields.flag("do_sample")) ||
        (overruling != nullptr && kind_of(*overruling) == JsonKind::kNull)) {
      continue;
    }
    fields.reject(setting.name,
                  std::format("is {}, which is not supported; to do without it, pass --hf-overrides '{{\"{}\": null}}'",
                              excerpt(text_of(*value)), setting.name));
  }
}

void read_end_tokens(const RequestFields& fields, std::vector<TokenId>& tokens) {
  constexpr std::string_view kName = "eos_token_id";
  if (const Json* ids = fields.find(kName); ids != nullptr && kind_of(*ids) == JsonKind::kList) {
    const std::vector<TokenId> listed = read_token_ids(*ids);
    validate_token_ids(listed, kName, std::numeric_limits<TokenId>::max());
    tokens.insert(tokens.end(), listed.begin(), listed.end());
  } else if (const std::optional<int> id = fields.integer(kName, 0)) {
    tokens.push_back(*id);
  }
}

// A model that also reads images has its language model's settings in text_config. Those outside it come first.
std::shared_ptr<const Json> with_text_settings(const Json& config) {
  std::string text;
  JsonWriter json(text);
  json.begin_object();
  const RequestFields outer(config);
  for (const RequestFields& fields : {outer.object("text_config"), outer}) {
    for (const auto& [name, value] : members_of(fields.json())) {
      if (kind_of(*value) != JsonKind::kNull && (&fields.json() == &config || outer.find(name) == nullptr)) {
        json.key(name).raw(text_of(*value));
      }
    }
  }
  json.end_object();
  return parse_object(text);
}

void read_defaults(const RequestFields& fields, ServedModel& model) {
  model.defaults = read_settings(fields, model.defaults);
  if (!fields.flag("do_sample", true)) {
    model.defaults.temperature = 0.0F;
  }
  if (const std::optional<int> most = fields.integer("max_new_tokens", 1)) {
    model.default_max_tokens = most;
  }
}

// `read` is given the file's settings.
void with_generation_file(const std::filesystem::path& file, const auto& read) {
  const auto json = parse_object(read_text_file(file), file.string());
  try {
    const auto settings = file.filename() == "config.json" ? with_text_settings(*json) : json;
    read(RequestFields(*settings));
  } catch (const Error& error) {
    throw Error("in " + file.string() + ", " + error.what());
  }
}

std::optional<std::filesystem::path> other_generation_file(const ServedModelOptions& options) {
  if (options.generation_config == "auto" || options.generation_config == "vllm") {
    return std::nullopt;
  }
  std::filesystem::path file = std::filesystem::path(options.generation_config) / "generation_config.json";
  if (std::error_code unreadable; !std::filesystem::is_regular_file(file, unreadable)) {
    throw Error("--generation-config takes auto, vllm or a folder with a generation_config.json, not '" +
                options.generation_config + "'");
  }
  return file;
}

void override_defaults(const std::string& given, ServedModel& model) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "do_sample", "max_new_tokens"});
  const auto json = parse_object(given.empty() ? "{}" : given, "--override-generation-config");
  try {
    const RequestFields fields(*json);
    for (const JsonMember& member : members_of(*json)) {
      if (std::ranges::count(kKnown, member.name) == 0) {
        fields.reject(excerpt(member.name), "cannot have a default: send it in each request");
      }
    }
    read_defaults(fields, model);
  } catch (const Error& error) {
    throw Error(std::string("in --override-generation-config, ") + error.what());
  }
}

}  // namespace

void read_generation_config(ServedModel& model, const ServedModelOptions& options) {
  const auto overrides = parse_object(model.hf_overrides.empty() ? "{}" : model.hf_overrides, "--hf-overrides");
  const auto take_defaults = [&](const RequestFields& fields) {
    refuse_lacked_settings(fields, *overrides);
    read_defaults(fields, model);
  };
  // Older checkpoints keep these settings in config.json, where transformers still looks for them. The spec has its
  // end tokens already, after the overrides.
  const std::filesystem::path own_file = model.folder / "generation_config.json";
  const bool has_own_file = is_present(own_file);
  if (options.generation_config == "auto") {
    with_generation_file(has_own_file ? own_file : model.folder / "config.json", take_defaults);
  } else if (const auto file = other_generation_file(options)) {
    with_generation_file(*file, take_defaults);
  }
  if (has_own_file) {
    with_generation_file(own_file,
                         [&](const RequestFields& fields) { read_end_tokens(fields, model.spec.end_tokens); });
  }
  override_defaults(options.generation_overrides, model);
}

void validate_generation_options(const ServedModelOptions& options) {
  other_generation_file(options);
  ServedModel model;
  override_defaults(options.generation_overrides, model);
}

}  // namespace moebius
