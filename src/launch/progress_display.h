// Shows long jobs on standard error: a bar on a terminal, and a plain line every few seconds anywhere else.
#pragma once

#include <cstdint>
#include <string>

#include "base/progress.h"

namespace moebius {

// It counts bytes, unless given another unit.
Progress make_progress_display(std::string unit = {});

// Such as "2.67 GB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace moebius
