// Stands in for NCCL. A communicator is its rank's number, and work happens when the outermost group ends.
#include <array>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cuda/stub/controls.h"

namespace {

struct Transfer {
  int from;
  int to;
  void* data;
  std::size_t bytes;
};

struct Group {
  int depth = 0;
  bool initialises = false;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

Group& open_group() {
  thread_local Group group;
  return group;
}

void block_while(const std::atomic<bool>& flag) {
  ++stub_nccl()->blocked_calls;
  while (flag) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  --stub_nccl()->blocked_calls;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

moebius::StubNccl* stub_nccl() {
  static moebius::StubNccl controls;
  return &controls;
}

int ncclGetVersion(int* version) {
  *version = stub_nccl()->version;
  return 0;
}

int ncclGetUniqueId(void* /*id*/) { return 0; }
int ncclCommGetAsyncError(const int* /*rank*/, int* /*status*/) { return 0; }
int ncclBroadcast() { return 1; }
int ncclAllReduce() { return 1; }
const char* ncclGetErrorString(int /*status*/) { return ""; }
const char* ncclGetLastError(const int* /*rank*/) { return ""; }

int ncclCommInitRank(int** communicator, int /*ranks*/, std::array<char, 128> /*id*/, int rank) {
  static std::array<int, 8> numbers{0, 1, 2, 3, 4, 5, 6, 7};
  *communicator = &numbers.at(rank);
  open_group().initialises = true;
  return 0;
}

int ncclCommAbort(const int* /*rank*/) {
  ++stub_nccl()->aborts;
  block_while(stub_nccl()->blocks_abort);
  return 0;
}

int ncclSend(void* data, std::size_t bytes, int /*type*/, int peer, const int* rank, void* /*stream*/) {
  open_group().sends.push_back({*rank, peer, data, bytes});
  return 0;
}

int ncclRecv(void* data, std::size_t bytes, int /*type*/, int peer, const int* rank, void* /*stream*/) {
  open_group().receives.push_back({peer, *rank, data, bytes});
  return 0;
}

int ncclGroupStart() {
  ++open_group().depth;
  return 0;
}

int ncclGroupEnd() {
  if (--open_group().depth > 0) {
    return 0;
  }
  const Group group = std::exchange(open_group(), {});
  const auto carry = stub_nccl()->carry.load();
  block_while(group.initialises ? stub_nccl()->blocks_init : stub_nccl()->blocks_swaps);
  for (const Transfer& receive : group.receives) {
    for (const Transfer& send : group.sends) {
      if (carry != nullptr && send.from == receive.from && send.to == receive.to) {
        carry(send.from, send.to, receive.data, send.data, send.bytes);
      }
    }
  }
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
