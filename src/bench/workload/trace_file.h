// Reads arrivals from a CSV file in the form of the Azure LLM inference traces.
#pragma once

#include <istream>

#include "bench/workload/workload.h"

namespace moebius {

// It needs the columns TIMESTAMP, ContextTokens and GeneratedTokens. The first arrival is at 0 seconds. Throws an Error
// that names the line and the cause.
Workload read_trace(std::istream& file);

}  // namespace moebius
