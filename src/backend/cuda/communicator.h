// A rank's NCCL communicator, and how it is waited for and given up.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/cuda/partition.h"
#include "base/numbers.h"
#include "network/links.h"
#include "network/nccl_library.h"
#include "network/network.h"

namespace moebius::cuda {

// Every graph that holds one of its swaps must be destroyed before it is: NCCL waits for that.
class Communicator {
 public:
  Communicator(NcclComm* handle, int rank, const Network* network, std::chrono::milliseconds deadline)
      : rank_(rank), network_(network), deadline_(deadline), handle_(handle) {}
  // Aborts, and gives NCCL a few seconds to do so.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  void queue(const Swap& swap, cudaStream_t stream);

  // Polls until `query` is no longer cudaErrorNotReady. CUDA's own waits would last for ever if a peer is lost; this
  // one throws then, after abort(), and at the deadline.
  void await(const std::function<cudaError_t()>& query);

  // Makes its kernels return. Any thread; it does not wait.
  void abort();

 private:
  void throw_if_failed();

  int rank_;
  const Network* network_;
  std::chrono::milliseconds deadline_;
  // NCCL allows one thread at a time. The thread that aborts may outlive this object.
  std::shared_ptr<std::timed_mutex> mutex_ = std::make_shared<std::timed_mutex>();
  NcclComm* handle_;
  std::atomic<bool> aborted_ = false;
  std::future<void> abort_ended_;
};

using Communicators = std::vector<std::shared_ptr<Communicator>>;

// The first half of connect_ranks, which calls no CUDA itself: `select(i)` makes the i-th local rank's card current.
Communicators join_ranks(const std::function<void(int)>& select, Range local_ranks, int ranks, Network* network,
                         std::chrono::milliseconds deadline);

// One for each of this process's ranks, each on a whole card. Every process calls this. NCCL has taken its memory and
// carried a pattern between all ranks by the time it returns. Each half throws an Error if it passes the deadline.
Communicators connect_ranks(std::span<const std::unique_ptr<Partition>> partitions, Range local_ranks, int ranks,
                            Network* network, std::chrono::milliseconds deadline);

}  // namespace moebius::cuda
