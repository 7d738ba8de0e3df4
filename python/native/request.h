// From the objects of a call to the front end's typed request. Everything here needs the GIL, and throws an Error that
// names what is wrong.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "frontend/generation/sampling_params.h"

namespace moebius::python {

// Text or token ids, or neither for a chat.
using PlainPrompt = std::variant<std::monostate, std::string, std::vector<TokenId>>;

// One prompt of a call. It holds nothing of Python's.
struct PromptRequest {
  PlainPrompt prompt;
  std::string json;  // an object with what is JSON by nature: a chat's messages and tools, and structured outputs
  SamplingParams params;
  std::optional<int> prompt_logprobs;         // how many alternatives
  std::optional<LogprobsMode> logprobs_mode;  // these two are the LLM's unless they are given
  std::optional<bool> return_sampling_mask;
};

// `prompt` is None for a chat. `params` has the attributes of moebius.SamplingParams, or none for the model's defaults.
PromptRequest read_request(nanobind::handle prompt, std::string json, const nanobind::dict& params);

}  // namespace moebius::python
