// Formats the replies of OpenAI's dialect, whole or streamed. A stream has one chunk for each token, and none before.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation/reply_format.h"
#include "frontend/model/served_model.h"

namespace moebius {

struct OpenAiPrompt {
  std::vector<TokenId> tokens;
  std::optional<std::string> echo;  // its text, if a completion is to begin with it
};

struct OpenAiReplyOptions {
  std::uint64_t id = 0;
  int samples = 1;  // choices for each prompt
  bool logprobs = false;
  int top_logprobs = 0;
  std::optional<int> prompt_logprobs;  // the alternatives that each of the prompt's tokens gets
  bool token_ids = false;
  bool tokens_as_ids = false;  // logprobs name tokens "token_id:N"
  bool layouts = false;        // say which layout computed each token
  bool usage_chunk = false;
  bool usage_in_every_chunk = false;
  bool hide_reasoning = false;
  bool named_tool = false;  // vLLM then gives "stop" as the reason, and not "tool_calls"
};

// `model` must outlive the format.
std::unique_ptr<ReplyFormat> make_completion_format(const ServedModel& model, std::vector<OpenAiPrompt> prompts,
                                                    const OpenAiReplyOptions& options);
std::unique_ptr<ReplyFormat> make_chat_format(const ServedModel& model, std::vector<OpenAiPrompt> prompts,
                                              const OpenAiReplyOptions& options);

// The answers to GET /v1/models/{name} and GET /v1/models.
std::string model_json(std::string_view name, int max_model_len);
std::string model_list_json(const ServedModel& model, int max_model_len);

}  // namespace moebius
