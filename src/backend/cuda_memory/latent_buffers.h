// What latent attention keeps in the workspace.
#pragma once

#include "base/bump_allocator.h"
#include "device/dimensions.h"

namespace moebius::cuda {

struct LatentBuffers {};

inline LatentBuffers allocate_latent(BumpAllocator& /*allocator*/, const Dimensions& /*dimensions*/,
                                     int /*multiprocessors*/) {
  return {};
}

}  // namespace moebius::cuda
