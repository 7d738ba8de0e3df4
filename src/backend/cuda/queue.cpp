#include "backend/cuda/queue.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "backend/cuda/api.h"

namespace moebius::cuda {
namespace {

std::vector<const void*>& kernels() {
  static std::vector<const void*> all;
  return all;
}

// The oldest architecture that any card's loaded code was compiled for, such as 80. Only from 90 on do kernels await
// their inputs, so older code must not overlap, whatever the card could do.
constexpr int kNothingLoaded = std::numeric_limits<int>::max();
std::atomic<int>& oldest_architecture() {
  static std::atomic<int> architecture = kNothingLoaded;
  return architecture;
}

bool kernels_overlap() {
  const int architecture = oldest_architecture();
  return architecture >= 90 && architecture != kNothingLoaded;
}

}  // namespace

void Queue::launch(const void* kernel, const Launch& launch, void** arguments) {
  if (launch.grid.x == 0 || launch.grid.y == 0) {
    return;
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (kernels_overlap() && !launch.alone && !last_was_alone_) {
    attributes.at(count++) = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                              .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (launch.clustered) {
    attributes.at(count++) = {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {2, 1, 1}}};
  }
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = dim3(launch.threads),
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = stream_,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  must(cudaLaunchKernelExC(&config, kernel, arguments));
  last_was_alone_ = launch.alone;
}

bool register_kernel(const void* kernel) noexcept {
  kernels().push_back(kernel);
  return true;
}

bool has_hopper_code() {
  cudaFuncAttributes attributes{};
  must(cudaFuncGetAttributes(&attributes, kernels().front()));
  return attributes.ptxVersion == 90 && attributes.binaryVersion == 90;
}

void load_kernels(int card) {
  int shared_limit = 0;
  must(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, card));
  for (const void* kernel : kernels()) {
    cudaFuncAttributes attributes{};
    must(cudaFuncGetAttributes(&attributes, kernel));
    oldest_architecture() = std::min(oldest_architecture().load(), attributes.ptxVersion);
    must(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              shared_limit - static_cast<int>(attributes.sharedSizeBytes)));
    // Kernels that divide L1 and shared memory differently cannot share a multiprocessor, and so cannot overlap.
    must(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  }
}

}  // namespace moebius::cuda
