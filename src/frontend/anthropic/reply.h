// Formats the replies of Anthropic's Messages API, whole or streamed.
#pragma once

#include <memory>

#include "frontend/generation/reply_format.h"
#include "frontend/openai/request.h"

namespace moebius {

// `model` must outlive the format. With `omits_thinking`, only a block's signature has the reasoning.
std::unique_ptr<ReplyFormat> make_message_format(const ServedModel& model, const ParsedChat& chat, bool omits_thinking);

}  // namespace moebius
