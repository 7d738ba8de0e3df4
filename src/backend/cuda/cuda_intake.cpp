#include "backend/cuda/cuda_intake.h"

#include <format>

#include "backend/cuda/api.h"
#include "base/error.h"

namespace moebius::cuda {
namespace {

class CudaIntake final : public Intake {
 public:
  CudaIntake(const Partition& partition, Queue& queue) : partition_(partition), queue_(queue) {}

  [[nodiscard]] std::optional<int> card() const override { return partition_.card(); }

  DeviceMemory allocate(std::size_t bytes) override {
    partition_.make_current();
    void* memory = nullptr;
    must(cudaMalloc(&memory, bytes));
    return {static_cast<std::byte*>(memory), [](std::byte* own) { cudaFree(own); }};
  }

  DeviceMemory open(const SharedMemory& /*shared*/) override { throw Error("CUDA IPC is not supported"); }

  void copy(void* target, const void* source, std::size_t bytes) override {
    partition_.make_current();
    must(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, queue_.stream_for_others()));
  }

  void clear(void* target, std::size_t bytes) override {
    must(cudaMemsetAsync(target, 0, bytes, queue_.stream_for_others()));
  }

  void place(std::span<const WeightCopy> /*copies*/) override { throw Error("weights are placed by the host"); }
  std::optional<int> finish() override { return std::nullopt; }

 private:
  const Partition& partition_;
  Queue& queue_;
};

}  // namespace

std::unique_ptr<Intake> make_intake(const Partition& partition, Queue& queue) {
  return std::make_unique<CudaIntake>(partition, queue);
}

}  // namespace moebius::cuda
