// vLLM's /tokenize and /detokenize. Both can take a while, and throw an Error that says what is wrong with the request.
#pragma once

#include <string>
#include <string_view>

#include "frontend/model/served_model.h"

namespace moebius {

std::string tokenize_json(std::string_view body, const ServedModel& model, int max_model_len);
std::string detokenize_json(std::string_view body, const ServedModel& model);

}  // namespace moebius
