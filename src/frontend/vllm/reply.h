// Formats the replies of POST /inference/v1/generate. A stream has one chunk for each token.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "frontend/generation/reply_format.h"
#include "frontend/model/served_model.h"

namespace moebius {

struct TokensReplyOptions {
  std::string id;  // if it is empty, the request's own stands in
  int samples = 1;
  std::size_t prompt_tokens = 0;
  std::optional<int> logprobs;  // the alternatives that each token gets
  std::optional<int> prompt_logprobs;
  bool sampling_mask = false;
  bool usage_chunk = false;
};

// `model` must outlive the format.
std::unique_ptr<ReplyFormat> make_tokens_format(const ServedModel& model, TokensReplyOptions options);

}  // namespace moebius
