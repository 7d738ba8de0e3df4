#include "layout/placement.h"

namespace moebius {
namespace {

Placement place_share(const Deployment& deployment, const Tensor& tensor, int rank, Layout held,
                      const PlaneOffsets& offsets) {
  const auto& [model, sharding, capacity, memory] = deployment;
  return {.share = share_of(model, sharding, tensor, rank, held),
          .offsets = offsets,
          .stride = padded_share_of(model, sharding, tensor, rank, held).columns.count,
          .packing = pack_share(model, sharding, tensor, held)};
}

}  // namespace

Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout) {
  const auto& [model, sharding, capacity, memory] = deployment;
  const bool is_expert = tensor_kind(tensor.role).scope == Scope::kExpert;
  const Layout kept =
      sharding.gathering.find(tensor.role, tensor.layer) != nullptr ? Layout::kTp : held_layout(capacity);
  Placement placement = place_share(deployment, tensor, rank, is_expert ? layout : kept,
                                    tensor_offsets(memory, tensor.role, tensor.layer));
  if (is_expert) {
    // An expert's block (j, s) is slice s of local expert j under EP, and this rank's slice of expert j * ranks + s
    // under TP. So the bytes are the same in number and place, and a switch only trades blocks between ranks.
    const int block = layout == Layout::kTp ? tensor.expert : tensor.expert - (tensor.expert % sharding.ranks);
    const Packing slice = pack_share(model, sharding, tensor, Layout::kTp);
    for (int plane = 0; plane < kPlanes; ++plane) {
      placement.offsets[plane] += block * slice.bytes[plane];
    }
  }
  return placement;
}

Placement place_for_steps(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout) {
  const GatheredTensor* gathered = deployment.sharding.gathering.find(tensor.role, tensor.layer);
  return gathered != nullptr && layout == Layout::kEp
             ? place_share(deployment, tensor, rank, layout,
                           gathered_offsets(deployment.memory, *gathered, tensor.layer))
             : place_tensor(deployment, tensor, rank, layout);
}

}  // namespace moebius
