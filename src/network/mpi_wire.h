// The wire between processes that a launcher has started.
#pragma once

#include <memory>

#include "network/wire.h"

namespace moebius {

// Starts MPI, which waits for all the processes, and for ever if one never comes. Once in a process's life.
std::unique_ptr<Wire> start_mpi();

}  // namespace moebius
