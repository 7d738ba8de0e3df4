// The commands and their flags.
#pragma once

#include <span>

#include "cli/serve/serve.h"

namespace moebius {

// Runs the command given and returns the exit status: 2 for a bad command line, 1 for any other failure.
int run_command_line(int argc, const char* const* argv);

// For a program that embeds the engine: MODEL and the flags of `serve`, but for HTTP's. Throws an Error.
ServeOptions read_engine_flags(std::span<const char* const> words);

// Once in a process.
void log_to_standard_error();

}  // namespace moebius
