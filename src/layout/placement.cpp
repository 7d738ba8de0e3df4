#include "layout/placement.h"

namespace moebius {

Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout) {
  const auto& [model, sharding, capacity, memory] = deployment;
  const bool is_expert = tensor_kind(tensor.role).scope == Scope::kExpert;
  const GatheredTensor* gathered = sharding.gathering.find(tensor.role, tensor.layer);
  const Layout held = is_expert || gathered != nullptr ? layout : held_layout(capacity);
  Placement placement{.share = share_of(model, sharding, tensor, rank, held),
                      .offsets = gathered != nullptr ? gathered_offsets(memory, *gathered, tensor.layer, layout)
                                                     : tensor_offsets(memory, tensor.role, tensor.layer),
                      .stride = padded_share_of(model, sharding, tensor, rank, held).columns.count,
                      .packing = pack_share(model, sharding, tensor, held)};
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

}  // namespace moebius
