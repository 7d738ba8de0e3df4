// How a test steers the library that stands in for NCCL, whose ranks are all in one process.
#pragma once

#include <atomic>
#include <cstddef>

namespace moebius {

struct StubNccl {
  std::atomic<int> version = 2'30'07;
  // The call does not return while its flag is set.
  std::atomic<bool> blocks_init = false;
  std::atomic<bool> blocks_swaps = false;
  std::atomic<bool> blocks_abort = false;
  std::atomic<int> blocked_calls = 0;
  std::atomic<int> aborts = 0;  // begun
  // Called for each receive whose send is in the same group.
  std::atomic<void (*)(int from, int to, void* target, const void* source, std::size_t bytes)> carry = nullptr;
};

}  // namespace moebius

extern "C" moebius::StubNccl* stub_nccl();
