// What a back end does in a rank's own memory before and after a swap. Like Ops, these run in the order called and
// accept zero rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/operands.h"

namespace moebius {

// Several ranks' terms of the same rows, as [count][rows][hidden]. They are summed in that order, in FP32.
struct Shares {
  const Bf16* terms = nullptr;
  int count = 1;
  int rows = 0;
};

// The rows of logits whose index at their owner is among `indices`. They travel as [rank][indices.count] rows of
// vocabulary_shard columns.
struct LogitRound {
  const Owner* owners = nullptr;  // [rows]
  int rows = 0;
  Range indices;

  // Negative for a row of another round, or of padding.
  [[nodiscard]] constexpr int place_of(const Owner& owner) const {
    return owner.rank >= 0 && owner.index < indices.end() ? owner.index - indices.first : -1;
  }
};

class Packer {
 public:
  virtual ~Packer() = default;

  virtual void sum_terms(const Branch& branch, int rows, Bf16* sums) = 0;
  // Without the embedding's scale. A token of another rank's shard gives zeros.
  virtual void look_up(const Embedding& embedding, int rows, Bf16* values) = 0;
  virtual void sum_shares(const Shares& shares, Bf16* sums) = 0;
  // Ops::add_norm with the shares for a branch. If it `replaces`, the residual is not read, and counts as zero.
  virtual void add_norm(const AddNorm& step, const Shares& shares, bool replaces) = 0;

  // Turns this rank's experts into their local indices, and all others into -1.
  virtual void keep_own_experts(std::int32_t* experts, int count) = 0;

  // From this rank's columns of all rows, to a place for each owner; and from a place for each rank, to this rank's
  // rows.
  virtual void pack_logits(const LogitRound& round, const float* shard, float* packed) = 0;
  virtual void unpack_logits(const LogitRound& round, const float* packed, float* logits) = 0;

  // Makes max_samples writes of a token to a slot, with a negative index for those that are not to be made.
  virtual void pack_tokens(const SampleBatch& samples, TableWrite* writes) = 0;
  virtual void unpack_tokens(const TableWrite* writes, int count, TokenId* last_tokens) = 0;

  // All within this rank.
  virtual void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes,
                           const BlockCopy* copies, int count) = 0;
};

}  // namespace moebius
