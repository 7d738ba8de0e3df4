// What the engine accepts. The scheduler and the kernels rely on it and do not check again.
#pragma once

#include <string>

#include "base/error.h"
#include "layout/capacity.h"
#include "model/spec.h"
#include "schedule/request.h"

namespace moebius {

// The prompt, or the prompt and the reply, cannot fit. Clients recognise this by its first words, which are OpenAI's,
// and then shorten their conversations.
class ContextOverflow : public Error {
 public:
  ContextOverflow(int max_request_tokens, const std::string& cause)
      : Error("This model's maximum context length is " + std::to_string(max_request_tokens) + " tokens. However, " +
              cause + ". Please shorten it, or raise --max-model-len.") {}
};

// Throws an Error naming the cause if the request is invalid or could never fit.
void validate_request(const Request& request, const ModelSpec& model, const Capacity& capacity);

}  // namespace moebius
