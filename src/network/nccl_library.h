// The functions of NCCL that are used, as all of its versions 2.x have them; they match nccl.h of 2.32. They are
// declared here because that header comes only with the library, a download of 330 MB that most deployments never load.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "network/shared_library.h"

namespace moebius {

struct NcclComm;

struct NcclId {
  std::array<char, 128> bytes;
};

using NcclStream = void*;              // a cudaStream_t
using NcclStatus = int;                // 0 is success
inline constexpr int kNcclBytes = 0;   // ncclInt8
inline constexpr int kNcclFloats = 7;  // ncclFloat32
inline constexpr int kNcclSum = 0;

class NcclLibrary {
  SharedLibrary library_{
      {"libnccl.so.2"}, "MOEBIUS_NCCL_LIBRARY", "install NCCL for CUDA 13 (pip's nvidia-nccl-cu13 has it)"};

  template <typename Function>
  struct Entry {
    Entry(const SharedLibrary& library, const char* name) : call(library.find<Function>(name)) {}
    template <typename... Arguments>
    auto operator()(Arguments... arguments) const {
      return call(arguments...);
    }
    Function* call;
  };

 public:
  Entry<NcclStatus(int* version)> get_version{library_, "ncclGetVersion"};
  Entry<NcclStatus(NcclId*)> get_unique_id{library_, "ncclGetUniqueId"};
  Entry<NcclStatus(NcclComm**, int ranks, NcclId, int rank)> init_rank{library_, "ncclCommInitRank"};
  Entry<NcclStatus(NcclComm*)> abort{library_, "ncclCommAbort"};
  Entry<NcclStatus(NcclComm*, NcclStatus*)> get_async_error{library_, "ncclCommGetAsyncError"};
  Entry<const char*(NcclStatus)> get_error_string{library_, "ncclGetErrorString"};
  Entry<const char*(NcclComm*)> get_last_error{library_, "ncclGetLastError"};
  Entry<NcclStatus()> group_start{library_, "ncclGroupStart"};
  Entry<NcclStatus()> group_end{library_, "ncclGroupEnd"};
  Entry<NcclStatus(const void*, std::size_t count, int type, int peer, NcclComm*, NcclStream)> send{library_,
                                                                                                    "ncclSend"};
  Entry<NcclStatus(void*, std::size_t count, int type, int peer, NcclComm*, NcclStream)> receive{library_, "ncclRecv"};
  Entry<NcclStatus(const void*, void*, std::size_t count, int type, int root, NcclComm*, NcclStream)> broadcast{
      library_, "ncclBroadcast"};
  Entry<NcclStatus(const void*, void*, std::size_t count, int type, int how, NcclComm*, NcclStream)> all_reduce{
      library_, "ncclAllReduce"};

  // NVIDIA's does not. One that says so by this symbol lets the CPU back end receive a trainer's weights.
  [[nodiscard]] bool carries_host_memory() const { return library_.has("ncclCarriesHostMemory"); }
};

// Loads the library the first time, or throws an Error.
const NcclLibrary& nccl();

// Throws an Error with NCCL's description unless the call succeeded.
void nccl_must(NcclStatus status);

// A group is ended whatever happens within it. Nothing in it starts before the outermost one ends.
void in_nccl_group(const std::function<void()>& calls);

// Such as "NCCL 2.28.3".
std::string nccl_version();

// If this version has a known fault that the exchanges could meet.
std::optional<std::string> nccl_warning();

}  // namespace moebius
