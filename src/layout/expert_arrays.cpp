#include "layout/expert_arrays.h"

namespace moebius {

std::vector<ExpertArray> expert_arrays(const ModelSpec& model, const Sharding& sharding, int layer) {
  std::vector<ExpertArray> arrays;
  for (int plane = 0; plane < kPlanes; ++plane) {
    for (const TensorKind& kind : tensor_kinds()) {
      if (kind.scope != Scope::kExpert || !kind.exists(model, layer)) {
        continue;
      }
      const std::size_t block_bytes =
          pack_share(model, sharding, describe_tensor(model, kind.role, layer), Layout::kTp).bytes[plane];
      if (block_bytes == 0) {
        continue;
      }
      if (!kind.adjoins || arrays.empty() || arrays.back().plane != plane || arrays.back().block_bytes != block_bytes) {
        arrays.push_back({.role = kind.role, .plane = plane, .block_bytes = block_bytes});
      }
      arrays.back().groups += sharding.experts / sharding.ranks;
    }
  }
  return arrays;
}

std::vector<SlotArray> slot_arrays(const ModelSpec& model, const Sharding& sharding, int layer) {
  std::vector<SlotArray> arrays;
  for (const TensorKind& kind : tensor_kinds()) {
    const bool is_divided = kind.scope == Scope::kExpert;
    if (!(is_divided || kind.by_slots()) || !kind.exists(model, layer)) {
      continue;
    }
    const Packing packing = pack_share(model, sharding, describe_tensor(model, kind.role, layer), Layout::kTp);
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (const std::size_t bytes = packing.bytes[plane]; bytes > 0) {
        arrays.push_back({kind.role, plane, is_divided ? bytes : bytes / sharding.experts, is_divided});
      }
    }
  }
  return arrays;
}

std::size_t expert_bytes_sent(const ModelSpec& model, const Sharding& sharding, Range layers) {
  std::size_t bytes = 0;
  for (int layer = layers.first; layer < layers.end(); ++layer) {
    for (const ExpertArray& array : expert_arrays(model, sharding, layer)) {
      bytes += array.block_bytes * array.groups * (sharding.ranks - 1);
    }
  }
  return bytes;
}

}  // namespace moebius
