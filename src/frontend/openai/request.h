// Reads the requests of OpenAI's dialect, with vLLM's common additions. It tokenizes, so it can take a while.
#pragma once

#include <string_view>

#include "frontend/generation/generation.h"
#include "frontend/model/served_model.h"

namespace moebius {

// Both throw an Error that says what is wrong with the request. `model` must outlive the result.
GenerationRequest read_completion_request(std::string_view body, const ServedModel& model, int max_model_len);
GenerationRequest read_chat_request(std::string_view body, const ServedModel& model, int max_model_len);

}  // namespace moebius
