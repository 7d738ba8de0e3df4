// What the JSON dialects share in filling a typed request. Everything here throws an ApiError that says what is wrong.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "frontend/generation/sampling_params.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/served_model.h"

namespace moebius {

// The fields of for_each_common_field, validated.
SamplingParams read_sampling_params(const RequestFields& fields, const ServedModel& model, const FieldNames& names);

// The seed, and the sampling fields that only vLLM has.
void read_vllm_params(const RequestFields& fields, SamplingParams& params);
// `cache_salt` and `extra_key`.
void read_cache_keys(const RequestFields& fields, SamplingParams& params);
LogprobsMode read_logprobs_mode(const RequestFields& fields, LogprobsMode otherwise);

// A model's generation_config.json has the same names as a request. `otherwise` has the values of absent fields.
SamplingSettings read_settings(const RequestFields& fields, const SamplingSettings& otherwise);

// Whatever is no list of integers gives ids that validation refuses.
std::vector<TokenId> read_token_ids(const Json& list);

// The items of field `name` if it is a batch, or else the field itself.
std::vector<const Json*> read_prompts(const RequestFields& fields, std::string_view name, int samples);

// A field that would change the reply and that we cannot honour, with the JSON of the values that ask for nothing.
struct Unsupported {
  std::string_view name;
  std::string_view neutral;
  std::string_view also_neutral;
};

// Refuses the first of `table` that asks for something.
void refuse(const RequestFields& fields, std::span<const Unsupported> table, std::string_view where = {});

}  // namespace moebius
