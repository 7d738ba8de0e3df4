// The commands and their flags.
#pragma once

namespace moebius {

// Runs the command given and returns the exit status: 2 for a bad command line, 1 for any other failure.
int run_command_line(int argc, const char* const* argv);

}  // namespace moebius
