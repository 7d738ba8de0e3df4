#include "frontend/generation/sampling_params.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <type_traits>

#include "frontend/generation/prompt_reader.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr int kMaxInteger = std::numeric_limits<int>::max();
constexpr double kMaxTemperature = 100.0;
constexpr double kMaxPenalty = 2.0;
constexpr double kMaxRepetitionPenalty = 1000.0;
constexpr double kMaxBias = 100.0;

[[noreturn]] void reject_param(const SamplingParams& params, std::string_view name, std::string_view complaint) {
  throw ApiError::in_field(params.path + std::string(name), complaint);
}

// NaN is not.
bool is_within(double value, double lowest, double highest) { return value >= lowest && value <= highest; }

template <typename Number>
void require_range(const SamplingParams& params, std::string_view name,
                   std::type_identity_t<std::optional<Number>> value, Number lowest, Number highest) {
  if (value && !is_within(*value, lowest, highest)) {
    const std::string_view kind = std::is_integral_v<Number> ? "an integer" : "a number";
    reject_param(params, name, std::format("must be {} from {} to {}", kind, lowest, highest));
  }
}

void validate_logit_bias(const SamplingParams& params, int vocabulary) {
  if (params.logit_bias.size() > kMaxLogitBiases) {
    reject_param(params, "logit_bias", std::format("may name at most {} tokens", kMaxLogitBiases));
  }
  for (const auto& [token, bias] : params.logit_bias) {
    if (!is_within(token, 0, vocabulary - 1)) {
      const std::string named = token == kNotAnInteger ? "something" : std::format("`{}`,", token);
      reject_param(params, "logit_bias",
                   std::format("names {} which is no token id from 0 to {}", named, vocabulary - 1));
    }
    if (!is_within(bias, -kMaxBias, kMaxBias)) {
      reject_param(params, "logit_bias", std::format("must have numbers from {} to {}", -kMaxBias, kMaxBias));
    }
  }
}

void validate_stops(const SamplingParams& params, const ServedModel& model) {
  validate_token_ids(params.stop_token_ids, params.path + "stop_token_ids", model.spec.vocabulary);
  if (params.stop_token_ids.size() > kMaxStopTokens) {
    reject_param(params, "stop_token_ids", std::format("may have at most {} ids", kMaxStopTokens));
  }
  if (params.stop.size() > kMaxStopStrings) {
    reject_param(params, "stop", std::format("has {} items, and may have {}", params.stop.size(), kMaxStopStrings));
  }
  std::size_t bytes = 0;
  for (const std::string& stop : params.stop) {
    if (!stop.empty()) {
      tokenizer_for("stop", model);
    }
    bytes += stop.size();
  }
  if (bytes > kMaxStopBytes) {
    reject_param(params, "stop", std::format("may have at most {} bytes in all", kMaxStopBytes));
  }
}

void validate_token_rules(const SamplingParams& params, const ServedModel& model) {
  if (params.allowed_token_ids) {
    validate_token_ids(*params.allowed_token_ids, params.path + "allowed_token_ids", model.spec.vocabulary);
    if (params.allowed_token_ids->empty()) {
      reject_param(params, "allowed_token_ids", "must have at least one id");
    }
  }
  std::size_t bytes = 0;
  for (const std::string& word : params.bad_words) {
    tokenizer_for("bad_words", model);
    if (word.empty()) {
      reject_param(params, "bad_words", "cannot have an empty string");
    }
    bytes += word.size();
  }
  if (bytes > kMaxBadWordBytes) {
    reject_param(params, "bad_words", std::format("may have at most {} bytes in all", kMaxBadWordBytes));
  }
}

void validate_for_trainers(const SamplingParams& params, int vocabulary, const FieldNames& names) {
  validate_token_ids(params.named_tokens, names.named_tokens, vocabulary);
  if (params.named_tokens.size() > kMaxNamedTokens) {
    throw ApiError::in_field(names.named_tokens, std::format("may have at most {} ids", kMaxNamedTokens));
  }
  if (params.cache_salt.size() > kMaxNameBytes) {
    throw ApiError::in_field("cache_salt", std::format("may have at most {} bytes", kMaxNameBytes));
  }
}

std::uint64_t salt_of(const SamplingParams& params) {
  if (params.cache_salt.empty() && params.extra_key.empty()) {
    return 0;
  }
  return std::hash<std::string>{}(
      std::format("{}:{}{}", params.cache_salt.size(), params.cache_salt, params.extra_key));
}

// As in vLLM, a greedy sample's processed logprobs are of the whole vocabulary, unless they come with its kept tokens.
ListWishes wishes_of(const SamplingParams& params, const Sampling& sampling, int vocabulary) {
  const bool is_greedy = sampling.temperature == 0.0F;
  const bool cuts =
      sampling.top_p < 1.0F || sampling.min_p > 0.0F || (sampling.top_k > 0 && sampling.top_k < vocabulary);
  const KeptTokens kept = is_greedy || cuts ? params.kept_tokens : KeptTokens::kNone;
  return {
      .filtered = params.logprobs_mode == LogprobsMode::kProcessed && (is_greedy ? kept != KeptTokens::kNone : cuts),
      .kept = kept,
      .named = params.named_tokens};
}

}  // namespace

LogprobsMode logprobs_mode_named(std::string_view name, std::string_view field) {
  const auto* found = std::ranges::find(kLogprobsModeNames, name);
  if (found == kLogprobsModeNames.end()) {
    const auto& [raw, tempered, processed] = kLogprobsModeNames;
    throw ApiError::in_field(field, std::format(R"(must be "{}", "{}" or "{}")", raw, tempered, processed));
  }
  return static_cast<LogprobsMode>(found - kLogprobsModeNames.begin());
}

int as_integer(double number) {
  const bool fits = is_within(number, kNotAnInteger, kMaxInteger) && std::trunc(number) == number;
  return fits ? static_cast<int>(number) : kNotAnInteger;
}

void validate(const SamplingParams& params, const ServedModel& model, const FieldNames& names) {
  validate_settings(params);
  require_range(params, "n", params.n, 1, kMaxSamples);
  require_range(params, names.min_tokens, params.min_tokens, 0, kMaxInteger);
  require_range(params, "presence_penalty", params.presence_penalty, -kMaxPenalty, kMaxPenalty);
  require_range(params, "frequency_penalty", params.frequency_penalty, -kMaxPenalty, kMaxPenalty);
  validate_logit_bias(params, model.spec.vocabulary);
  validate_stops(params, model);
  validate_token_rules(params, model);
  validate_for_trainers(params, model.spec.vocabulary, names);
}

void validate_settings(const SamplingParams& params) {
  require_range(params, "temperature", params.temperature, 0.0, kMaxTemperature);
  require_range(params, "top_p", params.top_p, 0.0, 1.0);
  require_range(params, "top_k", params.top_k, -1, kMaxInteger);
  require_range(params, "min_p", params.min_p, 0.0, 1.0);
  require_range(params, "repetition_penalty", params.repetition_penalty, 1.0 / kMaxRepetitionPenalty,
                kMaxRepetitionPenalty);
}

void validate_token_ids(std::span<const TokenId> ids, std::string_view field, int vocabulary) {
  if (std::ranges::any_of(ids, [vocabulary](TokenId id) { return id < 0 || id >= vocabulary; })) {
    throw ApiError::in_field(field, std::format("must be a list of token ids from 0 to {}", vocabulary - 1));
  }
}

SamplingSettings settings_of(const SamplingParams& params, const SamplingSettings& defaults) {
  const auto given_or = [](std::optional<double> given, float otherwise) {
    return static_cast<float>(given.value_or(otherwise));
  };
  return {.temperature = given_or(params.temperature, defaults.temperature),
          .top_p = given_or(params.top_p, defaults.top_p),
          .top_k = std::max(params.top_k.value_or(defaults.top_k), 0),
          .min_p = given_or(params.min_p, defaults.min_p),
          .repetition_penalty = given_or(params.repetition_penalty, defaults.repetition_penalty)};
}

Request request_for(const SamplingParams& params, const ModelSpec& model, const SamplingSettings& defaults) {
  const SamplingSettings settings = settings_of(params, defaults);
  const bool greedy = settings.top_p == 0.0F;  // the limit of ever fewer tokens
  Request request{.sampling = {.temperature = greedy ? 0.0F : settings.temperature,
                               .top_p = greedy ? 1.0F : settings.top_p,
                               .top_k = settings.top_k,
                               .top_logprobs = params.top_logprobs,
                               .min_p = settings.min_p,
                               .processed_logprob = params.logprobs_mode != LogprobsMode::kRaw},
                  .max_tokens = params.max_tokens,
                  .stop_tokens = params.stop_token_ids,
                  .prompt_logprobs = params.prompt_logprobs,
                  .min_tokens = params.min_tokens,
                  .penalties = {.presence = static_cast<float>(params.presence_penalty),
                                .frequency = static_cast<float>(params.frequency_penalty),
                                .repetition = settings.repetition_penalty},
                  .wants_routed_experts = params.return_routed_experts,
                  .priority = params.priority,
                  .cache_salt = salt_of(params)};
  request.lists = wishes_of(params, request.sampling, model.vocabulary);
  if (!params.ignore_eos) {
    request.stop_tokens.insert(request.stop_tokens.end(), model.end_tokens.begin(), model.end_tokens.end());
  }
  for (const auto& [token, bias] : params.logit_bias) {
    request.logit_bias.push_back({token, static_cast<float>(bias)});
  }
  return request;
}

TextOptions with_stops(TextOptions options, const SamplingParams& params) {
  options.stops = params.stop;
  std::erase(options.stops, "");
  options.show_stop = params.include_stop_str_in_output;
  options.min_tokens = params.min_tokens;
  options.special = params.skip_special_tokens ? SpecialTokens::kWithout : SpecialTokens::kWith;
  return options;
}

}  // namespace moebius
