// GET /experts: each expert's tokens and its place.
#pragma once

#include <string>

#include "engine/engine.h"

namespace moebius {

std::string experts_json(const Engine& engine);

}  // namespace moebius
