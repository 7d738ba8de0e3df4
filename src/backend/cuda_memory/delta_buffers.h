// What the delta rule keeps in the workspace.
#pragma once

#include "base/bump_allocator.h"
#include "device/dimensions.h"

namespace moebius::cuda {

struct DeltaBuffers {};

inline DeltaBuffers allocate_delta(BumpAllocator& /*allocator*/, const Dimensions& /*dimensions*/,
                                   int /*multiprocessors*/) {
  return {};
}

}  // namespace moebius::cuda
