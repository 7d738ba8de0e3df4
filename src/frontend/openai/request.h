// Reads the requests of OpenAI's dialect, with vLLM's common additions. It tokenizes, so it can take a while.
#pragma once

#include <string_view>
#include <vector>

#include "frontend/generation/generation.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/served_model.h"
#include "frontend/openai/reply.h"

namespace moebius {

struct RequestOptions;

// All throw an Error that says what is wrong with the request. `model` must outlive the result.
GenerationRequest read_completion_request(std::string_view body, const ServedModel& model, int max_model_len);
GenerationRequest read_chat_request(std::string_view body, const ServedModel& model, int max_model_len);

// A chat that has been read, for whichever API is to format its reply.
struct ParsedChat {
  GenerationRequest request;  // without a format
  std::vector<TokenId> prompt;
  OpenAiReplyOptions reply;
};

// The fields decide the delivery.
ParsedChat read_chat(const RequestFields& fields, const ServedModel& model, int max_model_len,
                     const RequestOptions& options);

}  // namespace moebius
