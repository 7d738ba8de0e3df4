#include "layout/placement.h"

namespace moebius {

Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout) {
  const Sharding& sharding = deployment.sharding;
  const bool is_expert = tensor_kind(tensor.role).scope == Scope::kExpert;
  const Layout held = is_expert ? layout : held_layout(deployment.capacity);
  // An expert's block (j, s) is slice s of local expert j under EP, and this rank's slice of expert j * ranks + s under
  // TP. So the bytes are the same in number and place, and a switch only trades blocks between ranks.
  const int block = layout == Layout::kTp ? tensor.expert : tensor.expert - (tensor.expert % sharding.ranks);
  return {.share = share_of(deployment.model, sharding, tensor, rank, held),
          .offset = tensor_offset(deployment.memory, tensor.role, tensor.layer) +
                    (block * deployment.memory.expert_block_bytes),
          .stride = padded_share_of(deployment.model, sharding, tensor, rank, held).columns.count};
}

}  // namespace moebius
