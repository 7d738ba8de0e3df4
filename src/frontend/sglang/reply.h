// Formats the replies of POST /generate. Each event of a stream is the whole reply so far.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "frontend/generation/generation.h"
#include "frontend/generation/reply_format.h"
#include "frontend/model/served_model.h"
#include "frontend/sglang/kept_sets.h"

namespace moebius {

struct SglangPrompt {
  std::vector<TokenId> tokens;
  bool logprobs = false;
  bool top_logprobs = false;
  bool named_logprobs = false;
  KeptForms kept;
  int logprobs_from = 0;        // the position of input_token_logprobs' first entry
  int routed_experts_from = 0;  // and of routed_experts' first row
};

struct SglangReplyOptions {
  std::vector<ChoiceName> names;  // one for each choice
  int samples = 1;                // choices for each prompt
  int stream_interval = 1;        // the fewest tokens between a choice's events, its first and last aside
  bool is_list = false;           // the whole reply is a list, and events have an index
  bool text_in_logprobs = false;
  bool prompt_ids = false;
};

// `model` must outlive the format.
std::unique_ptr<ReplyFormat> make_generate_format(const ServedModel& model, std::vector<SglangPrompt> prompts,
                                                  SglangReplyOptions options);

}  // namespace moebius
