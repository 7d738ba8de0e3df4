// How a prompt's tokens are to be chosen, and when they are to stop. Every dialect fills this, and so does Python, so
// all have the same defaults and ranges.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frontend/generation/reply_decoder.h"
#include "frontend/model/served_model.h"
#include "schedule/request.h"

namespace moebius {

// A reader puts these in place of values of the wrong type. They are in no range, so validation says what is expected.
inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
inline constexpr int kNotAnInteger = std::numeric_limits<int>::min();

// 16.0 is an integer: some languages write every number so.
int as_integer(double number);

// A dialect's names for the fields that errors blame.
struct FieldNames {
  std::string_view logprobs = "logprobs";
  std::string_view max_tokens = "max_tokens";
  std::string_view min_tokens = "min_tokens";
  std::string_view named_tokens = "logprob_token_ids";
};

struct SamplingParams {
  int n = 1;
  std::optional<int> max_tokens;  // unset: 16, but a chat has the model's default, or else runs to its end
  bool until_full = false;        // in place of that default
  int min_tokens = 0;
  std::optional<std::uint64_t> seed;

  // Those that are unset come from the model's generation_config.json, or are neutral.
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;

  double presence_penalty = 0.0;
  double frequency_penalty = 0.0;
  std::vector<std::pair<TokenId, double>> logit_bias;

  std::optional<std::vector<TokenId>> allowed_token_ids;
  std::vector<std::string> bad_words;
  std::optional<int> thinking_token_budget;
  int priority = 0;

  std::vector<std::string> stop;  // an empty one asks for nothing
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;

  int top_logprobs = 0;
  bool prompt_logprobs = false;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;  // of the reply; the prompt's are always raw
  std::vector<TokenId> named_tokens;                // whose logprobs are wanted at each position
  KeptTokens kept_tokens = KeptTokens::kNone;       // there are none to give if nothing is cut
  bool return_routed_experts = false;

  // Requests share KV only if both of these are the same.
  std::string cache_salt;
  std::string extra_key;

  std::string path;  // that errors put before a field's name, such as "sampling_params."
};

// Calls `visit(name, member)` for the fields that generation_config.json has too.
void for_each_setting(SamplingParams& params, const auto& visit) {
  visit("temperature", params.temperature);
  visit("top_p", params.top_p);
  visit("top_k", params.top_k);
  visit("min_p", params.min_p);
  visit("repetition_penalty", params.repetition_penalty);
}

// And for all those that mean the same in every dialect. A reader fills the rest itself.
void for_each_common_field(SamplingParams& params, const FieldNames& names, const auto& visit) {
  for_each_setting(params, visit);
  visit("n", params.n);
  visit(names.min_tokens, params.min_tokens);
  visit("presence_penalty", params.presence_penalty);
  visit("frequency_penalty", params.frequency_penalty);
  visit("logit_bias", params.logit_bias);
  visit("stop", params.stop);
  visit("stop_token_ids", params.stop_token_ids);
  visit("ignore_eos", params.ignore_eos);
  visit("include_stop_str_in_output", params.include_stop_str_in_output);
  visit("skip_special_tokens", params.skip_special_tokens);
}

// These throw an ApiError that names the field at fault.
LogprobsMode logprobs_mode_named(std::string_view name, std::string_view field);
void validate(const SamplingParams& params, const ServedModel& model, const FieldNames& names);
void validate_settings(const SamplingParams& params);
void validate_token_ids(std::span<const TokenId> ids, std::string_view field, int vocabulary);

// These take valid params. The request has no prompt, no seed and no default for its length.
SamplingSettings settings_of(const SamplingParams& params, const SamplingSettings& defaults);
Request request_for(const SamplingParams& params, const ModelSpec& model, const SamplingSettings& defaults);
TextOptions with_stops(TextOptions options, const SamplingParams& params);

}  // namespace moebius
