// Reads what vLLM and SGLang say of speculative decoding. Each reader throws an Error that does not name the option.
#pragma once

#include <string>

#include "launch/launch.h"
#include "layout/draft_options.h"

namespace moebius {

// By either engine's name, in any case.
DraftMethod read_draft_method(const std::string& text);

// vLLM's --speculative-config. Members that only tune vLLM pass in silence.
void read_speculative_config(const std::string& json, LaunchOptions& launch);

}  // namespace moebius
