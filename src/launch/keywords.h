// The launch options as Python spells them: max_model_len=4096 for --max-model-len 4096.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <variant>

#include "launch/launch.h"

namespace moebius {

// A number is given as its text.
using Keyword = std::pair<std::string, std::variant<bool, std::string>>;

// Takes our options and those of vLLM and SGLang. Logs which are ignored, and throws an Error that names every
// keyword at fault.
LaunchOptions read_keywords(std::string model, std::span<const Keyword> keywords);

// The engine's errors suggest options by their flags. This puts keywords in their place, and leaves all other text.
std::string with_keywords(const std::string& message);

}  // namespace moebius
