// Links on CUDA: a swap is one group of NCCL's sends and receives, and so one kernel.
#include "backend/cuda/api.h"
#include "backend/cuda/communicator.h"
#include "backend/cuda/cuda_device.h"

namespace moebius::cuda {
namespace {

Owned<cudaStream_t> create_stream() {
  cudaStream_t stream = nullptr;
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

class NcclLinks final : public Links {
 public:
  NcclLinks(Queue& queue, const RankMemory& memory, Communicator& communicator)
      : queue_(queue), memory_(memory), communicator_(communicator) {}

  [[nodiscard]] bool is_captured() const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    must(cudaStreamIsCapturing(queue_.stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  void run(const Swap& swap) override { queue(swap, queue_.stream_for_others()); }

  void begin(const Swap& swap) override {
    must(cudaEventRecord(packed_.get(), queue_.stream_for_others()));
    must(cudaStreamWaitEvent(side_.get(), packed_.get()));
    queue(swap, side_.get());
    must(cudaEventRecord(arrived_.get(), side_.get()));
  }

  void end() override { must(cudaStreamWaitEvent(queue_.stream_for_others(), arrived_.get())); }

 private:
  void queue(const Swap& swap, cudaStream_t stream) {
    for (const auto& buffer : swap.sends) {
      memory_.check_own({buffer.data, buffer.data + buffer.bytes});
    }
    for (const auto& buffer : swap.receives) {
      memory_.check_own({buffer.data, buffer.data + buffer.bytes});
    }
    communicator_.queue(swap, stream);
  }

  Queue& queue_;
  const RankMemory& memory_;
  Communicator& communicator_;
  Owned<cudaStream_t> side_ = create_stream();
  Owned<cudaEvent_t> packed_ = create_event();
  Owned<cudaEvent_t> arrived_ = create_event();
};

}  // namespace

std::unique_ptr<Links> make_nccl_links(Queue& queue, const RankMemory& memory, Communicator& communicator) {
  return std::make_unique<NcclLinks>(queue, memory, communicator);
}

}  // namespace moebius::cuda
