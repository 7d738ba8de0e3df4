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

// Where the tensor is loaded to. `layout` is that of its layer, and matters only for experts. Of a gathered tensor a
// rank holds TP's share, and of any other enough for every layout that the deployment runs.
Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout);
// Where a step reads it, which is the same place except for a gathered tensor in EP.
Placement place_for_steps(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout);

}  // namespace moebius
