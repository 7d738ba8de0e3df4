// How a server's process learns that it should stop, and makes sure that it does.
#pragma once

#include <sys/types.h>

namespace moebius {

inline constexpr unsigned kFailureExitSeconds = 6;
// More than the HTTP server gives last words to leave. With the default drain it stays within a container's usual 30.
inline constexpr unsigned kStopExitSeconds = 4;

// Until allow_orderly_stop(), SIGINT and SIGTERM end the process at once; and so does a second one afterwards.
void handle_stop_signals();
void allow_orderly_stop();
// In a parent, in their place. A launcher may signal the child as well, so what it is passed is never a second signal.
void relay_stop_signals_to(pid_t child);
// In such a child, on its main thread. A launcher that kills the parent's process group then only requests a stop, and
// this process ends in failure within kFailureExitSeconds.
void outlive_parent();
bool is_orphaned();

// Any thread. As that signal would, if it is not 0, but it never counts as a second one.
void request_stop(int signal);
// Returns the last signal, or 0.
int wait_for_stop();

// Ends the process by then, whatever it is waiting for.
void exit_in_failure_within(unsigned seconds);
void exit_in_success_within(unsigned seconds);

}  // namespace moebius
