// Sends that may not return. MPICH 5.0 on UCX crashes in a send to a process whose connection has been reset, where it
// should report an error. A thread that does so is put to sleep for good, and the others can still tell the clients.
#pragma once

#include <optional>

#include "network/mpi_library.h"

namespace moebius {

// Call once, after MPI has started: it handles the same signal. Crashes elsewhere stay crashes.
void catch_crashes_in_sends();

// Returns the request, or throws an Error.
MpiHandle start_send(const void* data, int bytes, int to, int tag);

// The peer of a send that has crashed. MPI is of no use after one.
std::optional<int> peer_of_crashed_send();

}  // namespace moebius
