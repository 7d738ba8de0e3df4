// A rank's stream of kernels.
//
// On Hopper a kernel starts while the one before it still runs (programmatic dependent launch). Until it calls
// await_inputs() it may read only what no kernel of a step writes: weights, page tables, the step's inputs and
// earlier steps' KV. Kernels that write those things are launched `alone`, and overlap with neither neighbour.
//
// Most kernels release the next one at once. A GEMM that is not Gemm::early does so only after its own wait, so the
// kernel after it may also count on everything before that GEMM having finished, as may any later one. The down
// projection, its biases, add_norm, a shared expert and the narrowing of routed tokens do.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>

namespace moebius::cuda {

// What shapes kernels' grids. It is the same on all ranks, because their blocks synchronise in pairs.
struct Hardware {
  int multiprocessors = 0;
  bool hopper = false;
};

struct Launch {
  dim3 grid;
  int threads = 0;
  std::size_t shared_bytes = 0;
  bool alone = false;
  bool clustered = false;  // see kernels/cluster.cuh
};

class Queue {
 public:
  Queue(cudaStream_t stream, const Hardware& hardware) : stream_(stream), hardware_(hardware) {}

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] int multiprocessors() const { return hardware_.multiprocessors; }
  [[nodiscard]] bool hopper() const { return hardware_.hopper; }

  // For work that is not one of our kernels, and so must not be overlapped by the next of them.
  cudaStream_t stream_for_others() {
    last_was_alone_ = true;
    return stream_;
  }

  // Does nothing if the grid is empty.
  void launch(const void* kernel, const Launch& launch, void** arguments);

 private:
  cudaStream_t stream_;
  Hardware hardware_;
  std::atomic<bool> last_was_alone_ = true;  // any thread may launch a copy
};

// Every kernel is registered before main() and loaded at start-up: CUDA would otherwise load it at its first launch,
// which synchronises the card and so deadlocks against a rank that is waiting there for this one.
bool register_kernel(const void* kernel) noexcept;
void load_kernels(int card);

// False if the current card would run code that was compiled for an older one.
bool has_hopper_code();

}  // namespace moebius::cuda
