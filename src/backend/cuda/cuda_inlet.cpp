#include "backend/cuda/cuda_inlet.h"

#include <format>

#include "backend/cuda/api.h"
#include "base/error.h"

namespace moebius::cuda {
namespace {

class CudaInlet final : public Inlet {
 public:
  explicit CudaInlet(int card) : card_(card) {
    must(cudaSetDevice(card_));
    cudaStream_t stream = nullptr;
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
  }
  ~CudaInlet() override { cudaSetDevice(card_); }

  void make_current() override { must(cudaSetDevice(card_)); }
  void* stream() override { return stream_.get(); }

  bool is_idle() override {
    const cudaError_t status = cudaStreamQuery(stream_.get());
    if (status != cudaErrorNotReady) {
      must(status);
    }
    return status == cudaSuccess;
  }

  std::span<std::byte> buffer() override { return {static_cast<std::byte*>(buffer_.get()), bytes_}; }

  void resize(std::size_t bytes) override {
    buffer_.reset();
    bytes_ = 0;
    void* buffer = nullptr;
    const cudaError_t status = bytes == 0 ? cudaSuccess : cudaMalloc(&buffer, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // or the next launch would be blamed
      throw Error(
          std::format("GPU {} has no room for a bucket of {} MiB; lower --gpu-memory-utilization, or send smaller ones",
                      card_, bytes >> 20U));
    }
    must(status);
    buffer_.reset(buffer);
    bytes_ = bytes;
  }

  void copy_within(std::size_t to, std::size_t from, std::size_t bytes) override {
    must(cudaMemcpyAsync(&buffer()[to], &buffer()[from], bytes, cudaMemcpyDeviceToDevice, stream_.get()));
  }
  void clear() override { must(cudaMemsetAsync(buffer_.get(), 0, bytes_, stream_.get())); }

 private:
  int card_;
  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  Owned<void*> buffer_{nullptr, cudaFree};
  std::size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<Inlet> make_cuda_inlet(int card) { return std::make_unique<CudaInlet>(card); }

}  // namespace moebius::cuda
