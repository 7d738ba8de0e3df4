// Which part of a tensor a rank holds, and where.
#pragma once

#include <cstddef>

#include "layout/deployment.h"
#include "model/tensors.h"

namespace moebius {

// The share lies at these offsets in the arena. BF16 has only the first.
struct Placement {
  Share share;
  PlaneOffsets offsets{};
  int stride = 0;   // in BF16, elements from one row to the next: its columns, unless they are padded
  Packing packing;  // in any other format

  [[nodiscard]] Packed packed(std::byte* arena) const { return packing.at(arena, offsets); }
};

// `layout` is that of the tensor's layer. Only experts and gathered tensors move in a switch: of the other weights, a
// rank holds enough for every layout that the deployment runs.
Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout);

}  // namespace moebius
