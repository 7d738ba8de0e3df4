// Formats the replies of OpenAI's Responses API, whole or streamed, and stores them.
#pragma once

#include <memory>
#include <string>

#include "frontend/generation/reply_format.h"
#include "frontend/openai/request.h"
#include "frontend/responses/store.h"
#include "frontend/responses/tools.h"

namespace moebius {

struct ResponseOptions {
  std::string id;
  std::string repeated_members;  // of the request, as JSON
  ClientTools tools;
  bool wraps_reasoning = false;  // in `encrypted_content` too

  // If it is set, it has the response before the client does. The rest are for it.
  ResponseStore* store = nullptr;
  std::string key;
  ConversationItems items;
};

// `model` must outlive the format.
std::unique_ptr<ReplyFormat> make_response_format(const ServedModel& model, const ParsedChat& chat,
                                                  ResponseOptions options);

}  // namespace moebius
