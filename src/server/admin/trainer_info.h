// What trainers and sglang-router ask an engine about itself, in SGLang's words or in vLLM's.
#pragma once

#include <string>

#include "server/service.h"

namespace moebius {

std::string server_info_json(const Service& service, bool with_vllm_config);
std::string model_info_json(const Service& service);
std::string weight_version_json(const Service& service);
// A list of one, since the ranks share a queue however they are laid out.
std::string loads_json(const Service& service);

std::string world_size_json(const Service& service);
std::string is_paused_json(const Service& service);
std::string is_sleeping_json(const Service& service);

}  // namespace moebius
