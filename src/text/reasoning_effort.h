// The words that templates have for how hard a model is to reason, where they differ from those that clients use.
#pragma once

#include <optional>
#include <string_view>

#include "text/chat_template.h"

namespace moebius {

// What the template is to get as `reasoning_effort`, if anything. `effort` is the client's, if it gave one.
std::optional<std::string_view> effort_for(const ChatTemplate& chat_template, bool wants_reasoning,
                                           std::optional<std::string_view> effort);

}  // namespace moebius
