#include "network/mpi_library.h"

#include <cstdlib>
#include <format>

#include "base/error.h"

namespace moebius {
namespace {

// Only the launcher's own kind of MPI can find the other processes.
SharedLibrary load_launchers_mpi() {
  constexpr const char* kVariable = "MOEBIUS_MPI_LIBRARY";
  constexpr const char* kOpenMpi = "libmpi.so.40";
  constexpr const char* kMpich = "libmpi.so.12";
  constexpr const char* kDebiansMpich = "libmpich.so.12";
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) {
    return {{kOpenMpi}, kVariable, "add Open MPI's lib folder to LD_LIBRARY_PATH"};
  }
  if (std::getenv("PMIX_RANK") != nullptr) {
    return {{kOpenMpi, kMpich, kDebiansMpich}, kVariable, "install Open MPI"};
  }
  return {{kMpich, kDebiansMpich}, kVariable, "install MPICH or an MPI that is compatible with it"};
}

MpiConstants constants_of(const SharedLibrary& library) {
  if (!library.has("ompi_mpi_comm_world")) {
    return {.world = 0x44000000, .byte = 0x4c00010d, .errors_return = 0x54000001, .any_source = -2, .source_word = 2};
  }
  const auto object = [&](const char* name) { return reinterpret_cast<MpiHandle>(library.find<void>(name)); };
  return {.world = object("ompi_mpi_comm_world"),
          .byte = object("ompi_mpi_byte"),
          .errors_return = object("ompi_mpi_errors_return"),
          .any_source = -1,
          .source_word = 0};
}

}  // namespace

const MpiLibrary& mpi() {
  static const MpiLibrary kLibrary = [] {
    // Or UCX, under most MPIs, would take SIGHUP for a request to log every call.
    setenv("UCX_DEBUG_SIGNO", "0", 0);  // NOLINT(concurrency-mt-unsafe)
    const SharedLibrary library = load_launchers_mpi();
    return MpiLibrary{library, constants_of(library)};
  }();
  return kLibrary;
}

// The text of the status itself is a stack of MPI's own calls.
void mpi_must(int status) {
  if (status == 0) {
    return;
  }
  std::array<char, 1024> text{};  // more than either's MPI_MAX_ERROR_STRING
  int kind = status;
  int length = 0;
  mpi().Error_class(status, &kind);
  mpi().Error_string(kind, text.data(), &length);
  throw Error(std::format("MPI failed ({}); a process or the link to it has probably been lost", text.data()));
}

bool is_complete(MpiHandle& request) {
  int complete = 0;
  MpiStatus status;
  mpi_must(mpi().Test(&request, &complete, &status));
  return complete != 0;
}

}  // namespace moebius
