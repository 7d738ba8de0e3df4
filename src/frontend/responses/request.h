// Reads a request for a response, in OpenAI's Responses API.
#pragma once

#include <string>
#include <string_view>

#include "frontend/generation/generation.h"
#include "frontend/model/served_model.h"
#include "frontend/responses/store.h"

namespace moebius {

// Both tokenize, so they can take a while, and throw an Error that says what is wrong with the request. `key` is its
// API key, which may be empty. `model` and `store` must outlive the result.
GenerationRequest read_response_request(std::string_view body, const ServedModel& model, int max_model_len,
                                        ResponseStore& store, std::string_view key);
std::string count_response_tokens_json(std::string_view body, const ServedModel& model, ResponseStore& store,
                                       std::string_view key);

}  // namespace moebius
