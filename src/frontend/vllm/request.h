// Reads POST /inference/v1/generate, vLLM's dialect for trainers. Token ids go in and out.
#pragma once

#include <string_view>

#include "frontend/generation/generation.h"
#include "frontend/model/served_model.h"

namespace moebius {

// Throws an Error that says what is wrong with the request. `model` must outlive the result.
GenerationRequest read_tokens_request(std::string_view body, const ServedModel& model, int max_model_len);

}  // namespace moebius
