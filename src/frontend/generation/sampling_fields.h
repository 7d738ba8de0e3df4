// Reads how a request's tokens are to be chosen and when they are to stop. Both throw an Error that says what is wrong.
#pragma once

#include <string_view>

#include "frontend/generation/reply_decoder.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/served_model.h"
#include "schedule/request.h"

namespace moebius {

// All that the dialects have in common: no prompt, length, logprobs or seed. They name only `min_tokens` differently.
Request read_sampling(const RequestFields& fields, const ModelSpec& model, const SamplingSettings& defaults,
                      std::string_view min_tokens);
TextOptions read_text_options(const RequestFields& fields, const ServedModel& model, std::string_view min_tokens);

// `otherwise` has the values of absent fields. A model's generation_config.json has the same names as a request.
SamplingSettings read_settings(const RequestFields& fields, const SamplingSettings& otherwise);

}  // namespace moebius
