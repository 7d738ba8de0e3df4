#include "frontend/generation/sampling_fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "frontend/generation/prompt_reader.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr double kMaxTemperature = 100.0;
constexpr double kMaxPenalty = 2.0;
constexpr double kMaxRepetitionPenalty = 1000.0;
constexpr double kMaxBias = 100.0;

float read_float(const RequestFields& fields, std::string_view name, double lowest, double highest, float otherwise) {
  return static_cast<float>(fields.number(name, lowest, highest).value_or(otherwise));
}

std::vector<TokenBias> read_logit_bias(const RequestFields& fields, int vocabulary) {
  const RequestFields object = fields.object("logit_bias");
  const Json& given = object.json();
  if (size_of(given) > kMaxLogitBiases) {
    fields.reject("logit_bias", "may name at most " + std::to_string(kMaxLogitBiases) + " tokens");
  }
  std::vector<TokenBias> biases;
  for (const auto& [name, value] : members_of(given)) {
    TokenId token = -1;
    const char* parsed = std::from_chars(name.data(), name.data() + name.size(), token).ptr;
    if (parsed != name.data() + name.size() || token < 0 || token >= vocabulary) {
      fields.reject("logit_bias",
                    "names `" + excerpt(name) + "`, which is no token id from 0 to " + std::to_string(vocabulary - 1));
    }
    if (kind_of(*value) != JsonKind::kNumber || std::abs(number_of(*value)) > kMaxBias) {
      fields.reject("logit_bias", "must have numbers from -100 to 100");
    }
    biases.push_back({token, static_cast<float>(number_of(*value))});
  }
  return biases;
}

std::vector<TokenId> read_stop_tokens(const RequestFields& fields, const ModelSpec& model) {
  std::vector<TokenId> tokens;
  if (const Json* ids = fields.find("stop_token_ids")) {
    tokens = fields.token_ids("stop_token_ids", *ids, model.vocabulary);
  }
  if (tokens.size() > kMaxStopTokens) {
    fields.reject("stop_token_ids", "may have at most " + std::to_string(kMaxStopTokens) + " ids");
  }
  if (!fields.flag("ignore_eos")) {
    tokens.insert(tokens.end(), model.end_tokens.begin(), model.end_tokens.end());
  }
  return tokens;
}

}  // namespace

SamplingSettings read_settings(const RequestFields& fields, const SamplingSettings& otherwise) {
  return {.temperature = read_float(fields, "temperature", 0.0, kMaxTemperature, otherwise.temperature),
          .top_p = read_float(fields, "top_p", 0.0, 1.0, otherwise.top_p),
          .top_k = std::max(fields.integer("top_k", -1).value_or(otherwise.top_k), 0),
          .min_p = read_float(fields, "min_p", 0.0, 1.0, otherwise.min_p),
          .repetition_penalty = read_float(fields, "repetition_penalty", 1.0 / kMaxRepetitionPenalty,
                                           kMaxRepetitionPenalty, otherwise.repetition_penalty)};
}

Request read_sampling(const RequestFields& fields, const ModelSpec& model, const SamplingSettings& defaults,
                      std::string_view min_tokens) {
  const SamplingSettings settings = read_settings(fields, defaults);
  const bool greedy = settings.top_p == 0.0F;  // the limit of ever fewer tokens
  return {.sampling = {.temperature = greedy ? 0.0F : settings.temperature,
                       .top_p = greedy ? 1.0F : settings.top_p,
                       .top_k = settings.top_k,
                       .min_p = settings.min_p},
          .stop_tokens = read_stop_tokens(fields, model),
          .min_tokens = fields.integer(min_tokens, 0).value_or(0),
          .penalties = {.presence = read_float(fields, "presence_penalty", -kMaxPenalty, kMaxPenalty, 0.0F),
                        .frequency = read_float(fields, "frequency_penalty", -kMaxPenalty, kMaxPenalty, 0.0F),
                        .repetition = settings.repetition_penalty},
          .logit_bias = read_logit_bias(fields, model.vocabulary)};
}

TextOptions read_text_options(const RequestFields& fields, const ServedModel& model, std::string_view min_tokens) {
  TextOptions options{
      .stops = fields.strings("stop", kMaxStopStrings),
      .show_stop = fields.flag("include_stop_str_in_output") || fields.flag("no_stop_trim"),
      .min_tokens = fields.integer(min_tokens, 0).value_or(0),
      .special = fields.flag("skip_special_tokens", true) ? SpecialTokens::kWithout : SpecialTokens::kWith};
  std::size_t bytes = 0;
  for (const std::string& stop : options.stops) {
    tokenizer_for("stop", model);
    if (stop.empty()) {
      fields.reject("stop", "cannot be an empty string");
    }
    bytes += stop.size();
  }
  if (bytes > kMaxStopBytes) {
    fields.reject("stop", "may have at most " + std::to_string(kMaxStopBytes) + " bytes in all");
  }
  return options;
}

}  // namespace moebius
