#include "backend/cuda/communicator.h"

#include <algorithm>
#include <format>
#include <thread>
#include <utility>

#include "backend/cuda/api.h"
#include "base/error.h"

namespace moebius::cuda {
namespace {

constexpr std::chrono::seconds kLongestCall(1);
constexpr std::chrono::seconds kLongestAbort(5);

}  // namespace

Communicator::~Communicator() {
  abort();
  abort_ended_.wait_for(std::min<std::chrono::milliseconds>(deadline_, kLongestAbort));
}

void Communicator::queue(const Swap& swap, cudaStream_t stream) {
  const std::scoped_lock lock(*mutex_);
  if (aborted_) {
    throw Error(std::format("rank {} stopped because another rank failed", rank_));
  }
  in_nccl_group([&] {
    for (const auto& [peer, data, bytes] : swap.sends) {
      nccl_must(nccl().send(data, bytes, kNcclBytes, peer, handle_, stream));
    }
    for (const auto& [peer, data, bytes] : swap.receives) {
      nccl_must(nccl().receive(data, bytes, kNcclBytes, peer, handle_, stream));
    }
  });
}

void Communicator::await(const std::function<cudaError_t()>& query) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kNap(10);   // a query takes a lock that launches need too
  constexpr std::chrono::seconds kLongestNap(1);  // anything longer was a suspension of the process
  Clock::duration waited{};
  Clock::time_point last = Clock::now();
  cudaError_t status = query();
  for (; status == cudaErrorNotReady; status = query()) {
    throw_if_failed();
    if (waited > deadline_) {
      throw Error(std::format("rank {} gave up waiting for NCCL after {} ms", rank_, deadline_.count()));
    }
    std::this_thread::sleep_for(kNap);
    const Clock::time_point now = Clock::now();
    waited += std::min<Clock::duration>(now - std::exchange(last, now), kLongestNap);
  }
  must(status);
  throw_if_failed();  // kernels that gave up have ended too
}

void Communicator::throw_if_failed() {
  if (network_ != nullptr) {
    network_->throw_if_failed();
  }
  const std::unique_lock lock(*mutex_, std::try_to_lock);
  if (aborted_) {
    throw Error(std::format("rank {} stopped because another rank failed", rank_));
  }
  if (lock.owns_lock()) {
    NcclStatus status = 0;
    nccl_must(nccl().get_async_error(handle_, &status));
    nccl_must(status);
  }
}

// On a thread of its own, because it returns only once the graphs are gone and the node's other ranks abort too. It is
// also how a sound communicator ends: ncclCommDestroy would wait for peers that may have exited.
void Communicator::abort() {
  if (aborted_.exchange(true)) {
    return;
  }
  std::packaged_task<void()> task([mutex = mutex_, handle = handle_] {
    // A call that keeps the lock is queueing behind a kernel that waits for a lost peer, and only the abort frees it.
    if (mutex->try_lock_until(std::chrono::system_clock::now() + kLongestCall)) {
      mutex->unlock();
    }
    nccl().abort(handle);
  });
  abort_ended_ = task.get_future();
  std::thread(std::move(task)).detach();
}

}  // namespace moebius::cuda
