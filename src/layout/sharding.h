// Who owns which heads, experts, intermediate channels and tokens of the vocabulary.
#pragma once

#include <algorithm>

#include "base/limits.h"
#include "base/numbers.h"
#include "base/packed_matrix.h"
#include "layout/gathering.h"
#include "layout/head_split.h"
#include "layout/layout.h"
#include "model/spec.h"
#include "model/tensors.h"

namespace moebius {

// Sizes after padding, which is zeros. Under EP, the expert in slot s is on rank s % ranks, at index s / ranks.
struct Sharding {
  int ranks = 1;
  int experts = 0;
  int expert_width = 0;
  int vocabulary_shard = 0;
  int hidden_slice = 0;  // in exact mode, the rows that TP gives a rank of each block's last projection
  Gathering gathering;   // which the planner adds where KV is short

  // An MLP's intermediate channels go to the ranks in blocks, as evenly as those allow, and at least one block to each.
  static constexpr int kMlpBlock = 64;
  [[nodiscard]] int padded_mlp(int width) const {
    return width == 0 ? 0 : std::max(round_up(width, kMlpBlock), ranks * kMlpBlock);
  }
  [[nodiscard]] Range mlp_intermediate_of(int width, int rank, Layout layout) const;
  // The most that any rank has.
  [[nodiscard]] int mlp_intermediate(int width, Layout layout) const {
    return mlp_intermediate_of(width, 0, layout).count;
  }
};

Sharding shard_model(const ModelSpec& model, int ranks);

// Throws an Error, naming the most ranks that work, if some rank would have no head.
void require_tp(const ModelSpec& model, int ranks);

// The most ranks, a power of two up to `limit`, that TP can split the heads among.
int most_tp_ranks(const ModelSpec& model, int limit = kMaxRanks);

// A rectangle of a tensor. It may be empty.
struct Share {
  Range rows;
  Range columns;
};

// What a rank computes with in a layout, padding left out.
Share share_of(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, int rank, Layout layout);
// The same with its padding, and for an expert as if the rank had it. No rank's is larger than rank 0's.
Share padded_share_of(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, int rank, Layout layout);

// How the largest share lies in memory, which all ranks follow. In BF16 it has only the bytes of one plane.
Packing pack_share(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, Layout layout);

}  // namespace moebius
