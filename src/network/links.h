// The one collective that all others are made of: an all-to-all of given ranges of bytes.
#pragma once

#include <cstddef>
#include <vector>

namespace moebius {

template <typename Byte>
struct PeerBuffer {
  int peer = 0;
  Byte* data = nullptr;
  std::size_t bytes = 0;
};

// One rank's part. Its n-th send to a peer, which may be itself, is that peer's n-th receive from it, and is as long.
// No receive overlaps anything else.
struct Swap {
  std::vector<PeerBuffer<const std::byte>> sends;
  std::vector<PeerBuffer<std::byte>> receives;
  // Optional, on all ranks or none: the one place where each peer has its one send to this rank, as an address in this
  // rank's arena. Ranks that share memory can then copy it from there.
  const std::byte* origin = nullptr;

  void send(int to, const void* data, std::size_t bytes) {
    if (bytes > 0) {
      sends.push_back({to, static_cast<const std::byte*>(data), bytes});
    }
  }
  void receive(int from, void* data, std::size_t bytes) {
    if (bytes > 0) {
      receives.push_back({from, static_cast<std::byte*>(data), bytes});
    }
  }
  void clear() {
    sends.clear();
    receives.clear();
  }
};

// A rank's links to all the ranks. All make the same calls in the same order, which is that of their devices' queues.
// Each rank of a process has its own, and calls it from its own thread. A peer is a rank of any process, and bytes for
// the same node stay off the network. A rank with nothing to swap still makes the call. A swap is no barrier.
class Links {
 public:
  virtual ~Links() = default;

  // What is queued between these two may overlap with the swap, and must leave its bytes alone. One at a time, and
  // not in a graph.
  virtual void begin(const Swap& swap) = 0;
  virtual void end() = 0;

  // Whether swaps are now being recorded in a graph, so that their sizes cannot depend on any data.
  [[nodiscard]] virtual bool is_captured() const { return false; }

  virtual void run(const Swap& swap) {
    begin(swap);
    end();
  }
};

}  // namespace moebius
