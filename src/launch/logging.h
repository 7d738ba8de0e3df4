// Where a program that runs an engine logs, and how much.
#pragma once

#include <string>

namespace moebius {

// `level` is one of --log-level's. A later call only changes the level.
void log_to_standard_error(const std::string& level = "info");

}  // namespace moebius
