#include "network/mpi_links.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "network/backoff.h"
#include "network/mpi_library.h"
#include "network/mpi_send.h"

namespace moebius {
namespace {

class MpiLinks final : public Links {
 public:
  explicit MpiLinks(const Network& network) : network_(network) {}

  void begin(const Swap& swap) override {
    network_.throw_if_failed();
    start(swap.receives, mpi().Irecv);
    start(swap.sends, start_send);
  }

  void end() override {
    // Within a step most waits are shorter than a sleep.
    constexpr std::chrono::microseconds kLongestSpin(500);
    // MPI may move a long buffer a little with each poll, and says so only by the time that the poll takes.
    constexpr std::chrono::microseconds kIdlePoll(30);
    Backoff backoff;
    while (!requests_.empty()) {
      const Backoff poll;
      if (is_complete(requests_.back())) {
        requests_.pop_back();
        continue;
      }
      network_.throw_if_failed();
      if (poll.waited() > kIdlePoll) {
        backoff.reset();
      }
      if (backoff.waited() < kLongestSpin) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(backoff.nap());
      }
    }
  }

 private:
  // Messages between two processes with one tag are matched in the order started.
  template <typename PeerBuffers, typename Call>
  void start(const PeerBuffers& buffers, Call call) {
    for (const auto& [peer, data, bytes] : buffers) {
      for (std::size_t done = 0; done < bytes; done += kLongestMpiBytes) {
        mpi_must(call(data + done, static_cast<int>(std::min(bytes - done, kLongestMpiBytes)), MPI_BYTE, peer,
                      kBufferTag, MPI_COMM_WORLD, &requests_.emplace_back()));
      }
    }
  }

  const Network& network_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::unique_ptr<Links> make_mpi_links(const Network& network) { return std::make_unique<MpiLinks>(network); }

}  // namespace moebius
