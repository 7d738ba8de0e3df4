#include "backend/cpu/thread_links.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace moebius::cpu {
namespace {

class ThreadLinks final : public Links {
 public:
  ThreadLinks(int rank, int ranks, OpenSwaps& swaps, const Arenas& arenas, RankBarrier& rank_barrier)
      : rank_(rank), ranks_(ranks), swaps_(swaps), arenas_(arenas), rank_barrier_(rank_barrier) {}

  void begin(const Swap& swap) override {
    const auto check_apart = [&](const auto& buffers) {
      for (const auto& buffer : buffers) {
        check(arenas_.holds(rank_, buffer.data, buffer.bytes), "a buffer lies in the rank's own arena");
        const auto overlaps = [&](const PeerBuffer<std::byte>& other) {
          return static_cast<const void*>(&other) != &buffer && other.data < buffer.data + buffer.bytes &&
                 buffer.data < other.data + other.bytes;
        };
        check(std::ranges::none_of(swap.receives, overlaps), "what a swap receives overlaps nothing else of it");
      }
    };
    check_apart(swap.sends);
    check_apart(swap.receives);
    swaps_[rank_] = swap;
  }

  void end() override {
    rank_barrier_.barrier(rank_);
    for (int peer = 0; peer < ranks_; ++peer) {
      const auto of_rank = [](int rank) {
        return std::views::filter([rank](const auto& buffer) { return buffer.peer == rank; });
      };
      auto sends = swaps_[peer].sends | of_rank(rank_);
      auto receives = swaps_[rank_].receives | of_rank(peer);
      check(std::ranges::equal(sends, receives, {}, &PeerBuffer<const std::byte>::bytes, &PeerBuffer<std::byte>::bytes),
            "a rank receives what its peers send it");
      for (auto send = sends.begin(); const PeerBuffer<std::byte>& receive : receives) {
        std::copy_n(send++->data, receive.bytes, receive.data);
      }
    }
    rank_barrier_.barrier(rank_);
  }

 private:
  int rank_;
  int ranks_;
  OpenSwaps& swaps_;
  const Arenas& arenas_;
  RankBarrier& rank_barrier_;
};

}  // namespace

std::unique_ptr<Links> make_thread_links(int rank, int ranks, OpenSwaps& swaps, const Arenas& arenas,
                                         RankBarrier& rank_barrier) {
  return std::make_unique<ThreadLinks>(rank, ranks, swaps, arenas, rank_barrier);
}

}  // namespace moebius::cpu
