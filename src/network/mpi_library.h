// The functions of MPI that are used.
#pragma once

#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <cstddef>

#include "network/shared_library.h"

#ifndef MPICH_VERSION
#error "this mpi.h is not MPICH's; point MPICH_HEADERS at that one"
#endif

namespace moebius {

// MPI counts in ints.
inline constexpr std::size_t kLongestMpiBytes = std::size_t{1} << 30U;

inline constexpr int kMessageTag = 0;
inline constexpr int kBufferTag = 1;

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration
#define MOEBIUS_MPI_FUNCTION(name) decltype(MPI_##name)* name = library.find<decltype(MPI_##name)>("MPI_" #name)

// NOLINTBEGIN(readability-identifier-naming)
struct MpiLibrary {
  SharedLibrary library{{"libmpi.so.12", "libmpich.so.12"},  // as Debian names it
                        "MOEBIUS_MPI_LIBRARY",
                        "install MPICH or an MPI that is compatible with it"};

  MOEBIUS_MPI_FUNCTION(Init_thread);
  MOEBIUS_MPI_FUNCTION(Finalize);
  MOEBIUS_MPI_FUNCTION(Comm_rank);
  MOEBIUS_MPI_FUNCTION(Comm_size);
  MOEBIUS_MPI_FUNCTION(Comm_set_errhandler);
  MOEBIUS_MPI_FUNCTION(Error_class);
  MOEBIUS_MPI_FUNCTION(Error_string);
  MOEBIUS_MPI_FUNCTION(Isend);
  MOEBIUS_MPI_FUNCTION(Irecv);
  MOEBIUS_MPI_FUNCTION(Iprobe);
  MOEBIUS_MPI_FUNCTION(Get_count);
  MOEBIUS_MPI_FUNCTION(Test);
};
// NOLINTEND(readability-identifier-naming)

#undef MOEBIUS_MPI_FUNCTION

// Loads the library the first time, or throws an Error.
const MpiLibrary& mpi();

// Throws an Error with MPI's description unless the call succeeded.
void mpi_must(int status);

// Whether the request is complete, which may have been found out before. Asking is what makes MPI move bytes.
bool is_complete(MPI_Request& request);

}  // namespace moebius
