#include "layout/placement.h"

namespace moebius {
namespace {

// An expert's block (j, s) is slice s of local expert j under EP, and this rank's slice of expert j * ranks + s under
// TP. So the bytes are the same in number and place, and a switch only trades blocks between ranks.
std::size_t expert_offset(const Deployment& deployment, int matrix, int expert, Layout layout) {
  const int block = layout == Layout::kTp ? expert : expert - (expert % deployment.sharding.ranks);
  return deployment.memory.layer.experts +
         (deployment.memory.expert_block_bytes * ((matrix * deployment.sharding.experts) + block));
}

std::size_t offset_of(const Deployment& deployment, const Tensor& tensor, Layout layout) {
  const MemoryMap& memory = deployment.memory;
  const std::size_t layer = memory.layers[tensor.layer];
  const MlpMap& mlp = deployment.model.has_experts(tensor.layer) ? memory.layer.shared : memory.layer.dense;
  switch (tensor.role) {
    case Role::kEmbedding:
      return memory.embedding;
    case Role::kHead:
      return memory.head;
    case Role::kFinalNorm:
      return memory.final_norm;
    case Role::kAttentionNorm:
      return layer + memory.layer.attention_norm;
    case Role::kQuery:
      return layer + memory.layer.query;
    case Role::kKey:
      return layer + memory.layer.key;
    case Role::kValue:
      return layer + memory.layer.value;
    case Role::kOutput:
      return layer + memory.layer.output;
    case Role::kQueryBias:
      return layer + memory.layer.query_bias;
    case Role::kKeyBias:
      return layer + memory.layer.key_bias;
    case Role::kValueBias:
      return layer + memory.layer.value_bias;
    case Role::kOutputBias:
      return layer + memory.layer.output_bias;
    case Role::kQueryNorm:
      return layer + memory.layer.query_norm;
    case Role::kKeyNorm:
      return layer + memory.layer.key_norm;
    case Role::kExpertNorm:
      return layer + memory.layer.expert_norm;
    case Role::kMlpGate:
      return layer + mlp.gate;
    case Role::kMlpUp:
      return layer + mlp.up;
    case Role::kMlpDown:
      return layer + mlp.down;
    case Role::kMlpScale:
      return layer + memory.layer.shared_scale;
    case Role::kRouter:
      return layer + memory.layer.router;
    case Role::kGate:
      return layer + expert_offset(deployment, 0, tensor.expert, layout);
    case Role::kUp:
      return layer + expert_offset(deployment, 1, tensor.expert, layout);
    case Role::kDown:
      break;
  }
  return layer + expert_offset(deployment, 2, tensor.expert, layout);
}

}  // namespace

Placement place_tensor(const Deployment& deployment, const Tensor& tensor, int rank, Layout layout) {
  const bool moves = tensor.role == Role::kGate || tensor.role == Role::kUp || tensor.role == Role::kDown;
  const Layout held = moves ? layout : held_layout(deployment.capacity);
  const Share share = share_of(deployment.model, deployment.sharding, tensor, rank, held);
  return {.share = share,
          .offset = offset_of(deployment, tensor, layout),
          .stride = tensor.role == Role::kMlpDown
                        ? deployment.sharding.mlp_intermediate_of(tensor.columns, rank, held).count
                        : share.columns.count};
}

}  // namespace moebius
