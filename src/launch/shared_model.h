// Gives every process of a deployment its copy of the model's files.
#pragma once

#include <filesystem>

#include "launch/launch.h"
#include "network/network.h"

namespace moebius {

// As fetch_model. Every process calls it, and it throws an Error on all if any has another model than the leader.
std::filesystem::path fetch_model_together(Network& network, LaunchOptions& launch, const MemoryLimits& limits);

}  // namespace moebius
