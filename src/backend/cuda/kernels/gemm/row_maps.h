// How Hopper's copy engine sees rows that lie anywhere in a pool. It is defined with the other tensor maps.
#pragma once

#include <cuda.h>

namespace moebius::cuda {

// A box is a swizzled tile of eight consecutive BF16 rows. Its third coordinate says where they start, in units of 128
// bytes, and the others are 0.
CUtensorMap map_eight_rows(const void* data, int columns);

}  // namespace moebius::cuda
