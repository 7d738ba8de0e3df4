// The sink that sends a reply to a client in its dialect, whole or as server-sent events.
#pragma once

#include <memory>

#include "base/responder.h"
#include "frontend/generation/generation.h"
#include "frontend/generation/reply_sink.h"

namespace moebius {

// Takes the format out of `request`, which must have its id by now.
std::shared_ptr<ReplySink> make_formatted_reply(GenerationRequest& request, std::shared_ptr<Responder> responder);

}  // namespace moebius
