// The functions of MPI that are used, from whichever MPI started this process. They are declared here because MPICH's
// mpi.h and Open MPI's describe different binary interfaces, and one program serves both.
#pragma once

#include <array>
#include <cstdint>

#include "network/shared_library.h"

namespace moebius {

// An int in MPICH, and a pointer in Open MPI. On x86-64 both are passed in one register, and an int that is written to
// a zeroed handle's address is that handle's value.
using MpiHandle = std::uintptr_t;

// Room for either's MPI_Status.
struct alignas(MpiHandle) MpiStatus {
  std::array<int, 8> words{};
};

// All else in which the two differ.
struct MpiConstants {
  MpiHandle world;
  MpiHandle byte;
  MpiHandle errors_return;
  int any_source;
  int source_word;  // of a status
};

inline constexpr int kMpiThreadMultiple = 3;

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration
#define MOEBIUS_MPI_FUNCTION(name, ...) int (*name)(__VA_ARGS__) = library.find<int(__VA_ARGS__)>("MPI_" #name)

// NOLINTBEGIN(readability-identifier-naming)
struct MpiLibrary {
  SharedLibrary library;
  MpiConstants constants;

  MOEBIUS_MPI_FUNCTION(Init_thread, int* argc, char*** argv, int wanted, int* provided);
  MOEBIUS_MPI_FUNCTION(Finalize, void);
  MOEBIUS_MPI_FUNCTION(Comm_rank, MpiHandle group, int* rank);
  MOEBIUS_MPI_FUNCTION(Comm_size, MpiHandle group, int* size);
  MOEBIUS_MPI_FUNCTION(Comm_set_errhandler, MpiHandle group, MpiHandle handler);
  MOEBIUS_MPI_FUNCTION(Error_class, int code, int* kind);
  MOEBIUS_MPI_FUNCTION(Error_string, int code, char* text, int* length);
  MOEBIUS_MPI_FUNCTION(Isend, const void* data, int count, MpiHandle type, int to, int tag, MpiHandle group,
                       MpiHandle* request);
  MOEBIUS_MPI_FUNCTION(Irecv, void* data, int count, MpiHandle type, int from, int tag, MpiHandle group,
                       MpiHandle* request);
  MOEBIUS_MPI_FUNCTION(Iprobe, int from, int tag, MpiHandle group, int* found, MpiStatus* status);
  MOEBIUS_MPI_FUNCTION(Get_count, const MpiStatus* status, MpiHandle type, int* count);
  MOEBIUS_MPI_FUNCTION(Test, MpiHandle* request, int* complete, MpiStatus* status);
};
// NOLINTEND(readability-identifier-naming)

#undef MOEBIUS_MPI_FUNCTION

// Loads the library the first time, or throws an Error.
const MpiLibrary& mpi();

// Throws an Error with MPI's description unless the call succeeded.
void mpi_must(int status);

// Whether the request is complete, which may have been found out before. Asking is what makes MPI move bytes.
bool is_complete(MpiHandle& request);

}  // namespace moebius
