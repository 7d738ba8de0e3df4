#include "model/readers/rope.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <nlohmann/json.hpp>
#include <numbers>
#include <string>
#include <string_view>

#include "base/error.h"

namespace moebius {
namespace {

constexpr double kTurn = 2.0 * std::numbers::pi;

double yarn_gain_of(double factor, double weight) { return 1.0 + (0.1 * weight * std::log(std::max(factor, 1.0))); }

bool is_nonzero(const Config& rope, std::string_view key) { return rope.has(key) && rope.at(key) != 0; }

// What YaRN multiplies queries and keys by where they turn, since slower turns flatten the scores.
double yarn_gain(const Config& rope, double factor) {
  if (rope.has("attention_factor")) {
    return rope.positive("attention_factor");
  }
  return is_nonzero(rope, "mscale") && is_nonzero(rope, "mscale_all_dim")
             ? yarn_gain_of(factor, rope.positive("mscale")) / yarn_gain_of(factor, rope.positive("mscale_all_dim"))
             : yarn_gain_of(factor, 1.0);
}

void read_yarn(const Config& rope, Mixer& mixer, int& max_positions) {
  if (rope.has("attn_factor")) {
    throw Error(
        R"(config.json: rope_scaling has attn_factor, which transformers ignores and vLLM applies; drop it with )"
        R"(--hf-overrides '{"rope_scaling": {"attn_factor": null}}', and give any gain as attention_factor)");
  }
  RopeScaling& scaling = mixer.rope.scaling;
  scaling.kind = RopeScaling::Kind::kYarn;
  scaling.factor = rope.positive("factor");
  scaling.slow_turns = rope.positive_or("beta_slow", 1.0);
  scaling.fast_turns = rope.positive_or("beta_fast", 32.0);
  rope.refuse_null("truncate");
  scaling.whole_pairs = !rope.has("truncate") || rope.flag("truncate");
  if (const double gain = yarn_gain(rope, scaling.factor); mixer.rope.size == mixer.head_size) {
    mixer.scale *= static_cast<float>(gain * gain);
  } else {
    mixer.rope.gain = static_cast<float>(gain);
  }
  // Users add YaRN to a config whose max_position_embeddings is still the length without it.
  const double reach = std::min<double>(scaling.factor * scaling.original_positions, kMaxPositions);
  max_positions = std::max(max_positions, static_cast<int>(reach));
}

void read_llama3(const Config& rope, RopeScaling& scaling) {
  scaling.kind = RopeScaling::Kind::kLlama3;
  scaling.factor = rope.positive("factor");
  scaling.slow_turns = rope.positive("low_freq_factor");
  scaling.fast_turns = rope.positive("high_freq_factor");
  rope.expect(scaling.fast_turns >= scaling.slow_turns, "high_freq_factor", "at least low_freq_factor");
}

// These are read under other names, or from the top of the config, or matter only to images.
bool is_respelt(std::string_view key) {
  return key == "type" || key == "rope_theta" || key == "partial_rotary_factor" || key.starts_with("mrope_");
}

// transformers would scale nothing, which cannot be what was meant.
void refuse_untyped(const nlohmann::json& settings) {
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_null() && !is_respelt(key) && (key != "factor" || value != 1)) {
      throw Error(std::format(
          "config.json: rope_scaling (or rope_parameters) has {} but no rope_type; add yarn, llama3 or linear",
          nlohmann::json(key).dump()));
    }
  }
}

void refuse_idle_overrides(const nlohmann::json& overrides, const Config& rope, std::string_view type) {
  const nlohmann::json settings = overrides.value("rope_scaling", nlohmann::json());
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_null() && !is_respelt(key) && !rope.was_asked(key)) {
      throw Error(std::format("--hf-overrides sets {} in rope_scaling, which the rope_type \"{}\" does not use",
                              nlohmann::json(key).dump(), type));
    }
  }
}

int read_turning_size(const Config& config, const RopeForm& form, int head_size) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  constexpr int kUnit = 16;
  if (!form.partial) {
    return form.size > 0 ? form.size : head_size;
  }
  const int size = static_cast<int>(head_size * std::min(config.positive(kKey), 2.0));
  config.expect(size > 0 && size <= head_size && size % kUnit == 0, kKey,
                std::format("such that a multiple of {} of a head's {} values turn", kUnit, head_size));
  return size;
}

void read_scaling(const Config& config, Mixer& mixer, int& max_positions) {
  const nlohmann::json& settings = config.at("rope_scaling");
  config.expect(settings.is_object() && std::ranges::none_of(settings, &nlohmann::json::is_object), "rope_scaling",
                "one object of settings for all layers");
  const Config rope(settings);
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  const Config& nearest = config.has(kOriginal) ? config : rope;
  const int original_positions = nearest.has(kOriginal) ? nearest.size(kOriginal, kMaxPositions)
                                                        : config.size("max_position_embeddings", kMaxPositions);
  if (!rope.has("rope_type")) {
    refuse_untyped(settings);
  }
  const std::string type = rope.has("rope_type") ? rope.text("rope_type") : "default";
  if (type == "yarn") {
    mixer.rope.scaling.original_positions = original_positions;
    read_yarn(rope, mixer, max_positions);
  } else if (type == "llama3") {
    mixer.rope.scaling.original_positions = original_positions;
    read_llama3(rope, mixer.rope.scaling);
  } else if (type == "linear") {
    mixer.rope.scaling.factor = rope.positive("factor");
  } else {
    rope.refuse_unless("rope_type", "default", "RoPE scaling other than yarn, llama3 and linear");
  }
  if (mixer.kind == Mixer::Kind::kLatent && type != "default" && is_nonzero(rope, "mscale_all_dim")) {
    const double gain = yarn_gain_of(mixer.rope.scaling.factor, rope.positive("mscale_all_dim"));
    mixer.scale *= static_cast<float>(gain * gain);
  }
  refuse_idle_overrides(config.overrides(), rope, type);
}

// As if the model had only layers of one type.
Config config_for_layers(const Config& config, const RopeForm& form) {
  nlohmann::json own{{"rope_scaling", config.section("rope_scaling").at(form.layer_type)}};
  own["max_position_embeddings"] = config.at("max_position_embeddings");
  respell_rope(own);
  // Otherwise the layers must have a share of their own: which one transformers assumes depends on their scaling.
  constexpr double kAssumedShare = 0.334;
  const nlohmann::json::json_pointer type("/rope_scaling/rope_type");
  if (config.has("partial_rotary_factor") && config.at("partial_rotary_factor") == kAssumedShare &&
      (!own.contains(type) || own.at(type) == "default")) {
    own.emplace("partial_rotary_factor", kAssumedShare);
  }
  return Config(own, "config.json", std::format("rope_parameters.{}.", form.layer_type));
}

void read_own_rope(const Config& config, const RopeForm& form, Mixer& mixer, int& max_positions) {
  mixer.rope.size = read_turning_size(config, form, mixer.head_size);
  mixer.rope.base = config.positive(form.base_key);
  config.expect(mixer.rope.base > 1.0, form.base_key, "more than 1");
  if (config.has("rope_scaling")) {
    read_scaling(config, mixer, max_positions);
  }
}

// 0 up to `from`, and 1 from `to` on.
double ramp(double x, double from, double to) {
  return std::clamp((x - from) / (to == from ? 0.001 : to - from), 0.0, 1.0);
}

// How much of the slowing a pair of dimensions gets, from 0 to 1.
double slowed_share(const RopeSettings& rope, int pair, double frequency) {
  const RopeScaling& scaling = rope.scaling;
  if (scaling.kind == RopeScaling::Kind::kLinear) {
    return 1.0;
  }
  if (scaling.kind == RopeScaling::Kind::kLlama3) {
    return 1.0 - ramp(frequency * scaling.original_positions / kTurn, scaling.slow_turns, scaling.fast_turns);
  }
  const auto pair_that_turns = [&](double times) {
    return rope.size * std::log(scaling.original_positions / (times * kTurn)) / (2.0 * std::log(rope.base));
  };
  const double first = pair_that_turns(scaling.fast_turns);
  const double last = pair_that_turns(scaling.slow_turns);
  return ramp(pair, std::max(scaling.whole_pairs ? std::floor(first) : first, 0.0),
              std::min(scaling.whole_pairs ? std::ceil(last) : last, rope.size - 1.0));
}

}  // namespace

void respell_rope(nlohmann::json& config) {
  if (config.contains("rope_scaling") && config["rope_scaling"] == nlohmann::json::object()) {
    config.erase("rope_scaling");  // unlike an empty rope_parameters, it leaves a family's default in place
  }
  nlohmann::json unread;
  if (config.contains("rope_parameters")) {
    (config["rope_scaling"].empty() ? config["rope_scaling"] : unread) = config["rope_parameters"];
  }
  if (!config.contains("rope_scaling") || !config["rope_scaling"].is_object()) {
    return;
  }
  nlohmann::json& rope = config["rope_scaling"];
  if (rope.contains("type") && !rope.contains("rope_type")) {
    rope["rope_type"] = rope["type"];
  }
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(key)) {
      config[key] = rope[key];
    }
  }
  // As when the usual lines for YaRN are added to a config that version 5 saved.
  if (unread.contains("rope_theta") && !config.contains("rope_theta")) {
    throw Error(
        "config.json: rope_scaling hides rope_parameters from transformers, and the rope_theta in it; put all of "
        "RoPE's settings in one of the two");
  }
}

void read_rope(const Config& config, const RopeForm& form, Mixer& mixer, int& max_positions) {
  if (!form.layer_type.empty() && config.has("rope_scaling") && config.at("rope_scaling").contains(form.layer_type)) {
    if (!std::ranges::all_of(config.overrides().value("rope_scaling", nlohmann::json()), &nlohmann::json::is_object)) {
      throw Error(
          std::format("--hf-overrides sets RoPE for all layers, but config.json has settings for each type of "
                      "layer; put them under a key such as {}",
                      form.layer_type));
    }
    read_own_rope(config_for_layers(config, form), {form.partial, form.size}, mixer, max_positions);
  } else {
    read_own_rope(config, form, mixer, max_positions);
  }
}

std::vector<float> rope_frequencies(const RopeSettings& rope) {
  // In float, as transformers does it: at distant positions the last bit of a frequency shows.
  std::vector<float> frequencies;
  for (int pair = 0; 2 * pair < rope.size; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rope.size);
    const double plain = 1.0F / std::pow(static_cast<float>(rope.base), exponent);
    frequencies.push_back(
        static_cast<float>(std::lerp(plain, plain / rope.scaling.factor, slowed_share(rope, pair, plain))));
  }
  return frequencies;
}

}  // namespace moebius
