// Reads the requests of Anthropic's Messages API. It tokenizes, so it can take a while.
#pragma once

#include <string>
#include <string_view>

#include "frontend/generation/generation.h"
#include "frontend/model/served_model.h"

namespace moebius {

// Both throw an Error that says what is wrong with the request. `model` must outlive the result.
GenerationRequest read_messages_request(std::string_view body, const ServedModel& model, int max_model_len);
// The answer to POST /v1/messages/count_tokens.
std::string count_message_tokens_json(std::string_view body, const ServedModel& model);

}  // namespace moebius
