// The CUDA back end: rank r runs on GPU r, or, with more ranks than GPUs, on a share of one's multiprocessors.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "device/backend.h"
#include "network/links.h"

namespace moebius {

// 0 without an NVIDIA driver or a visible GPU. Throws, with the remedy, if the driver is too old.
int count_cuda_devices();

// Copies what another library holds on a card to the host, after all work on that card's default stream.
void read_cuda_memory(int card, const void* source, std::span<std::byte> target);

enum class CudaKernels : bool {
  kBest,
  kPortable,  // what Ampere runs, on any card
};

// Makes a rank's links in place of NCCL's, so that tests can run the collective transport on one card, without graphs.
using StandInLinks = std::function<std::unique_ptr<Links>(Device&, int rank)>;

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options, CudaKernels kernels = CudaKernels::kBest,
                                           StandInLinks stand_in = {});

}  // namespace moebius
