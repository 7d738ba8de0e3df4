// What ranks do together. All ranks make the same calls in the same order, idle ones too. device/exact.h says what
// differs in exact mode.
//
// Arenas are laid out alike, so a pointer into this rank's arena also names the same place on every peer. Sums run
// in rank order in FP32 and give every rank the same bits. Every wait has a deadline: past it, a call here or the
// next Device::wait throws an Error that names the rank waited for. MPI and NCCL cannot tell a slow peer from a stuck
// one, so their waits end when the network fails or the back end is aborted.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>

#include "device/operands.h"

namespace moebius {

class Links;

// How many rows each rank brings to an exchange. Joined, they lie in rank order.
using RowCounts = std::array<int, kMaxRanks>;

// Rank r has the columns from entry r up to entry r + 1.
using ColumnCuts = std::array<int, kMaxRanks + 1>;

class Exchange {
 public:
  virtual ~Exchange() = default;

  // Nothing called after this starts, or prefetches, until all ranks have finished everything called before it.
  virtual void barrier() = 0;

  // Looks this rank's tokens up in whichever shard has them: residual = scale * embedding, normed = norm(residual).
  // Without `rows`, all ranks have the same tokens.
  virtual void embed(const Embedding& embedding, const Norm& norm, const Hidden& hidden,
                     const std::optional<RowCounts>& rows) = 0;

  // TP: Ops::add_norm with the sum of every rank's branch.
  virtual void reduce_add_norm(const AddNorm& step) = 0;

  // Exact mode's TP: lays the ranks' columns of the same rows side by side, with cuts at multiples of kBand. The result
  // lasts until the next exchange, and at most two of these come between two reductions.
  virtual const Bf16* join_columns(const Bf16* own, int rows, const ColumnCuts& cuts) = 0;

  // EP: sends each token once to each rank that has one of its experts. Expert e is on rank e % ranks, at index
  // e / ranks. Returns the rows of all ranks joined, with local expert indices, and -1 for other ranks' experts.
  virtual Routed dispatch(const Routed& routed, const RowCounts& rows) = 0;

  // EP: the way back. step.branch is what Ops::experts made of the last dispatch; step.hidden is this rank's rows.
  virtual void combine_add_norm(const AddNorm& step, const RowCounts& rows) = 0;

  // Whether so many rows, over all ranks, should take each feed-forward block in two halves, by way of overlap().
  [[nodiscard]] virtual bool overlaps(int /*rows*/) const { return false; }

  // Calls both in order, with the same results as ever, but the data of the one exchange that `exchange` makes may
  // travel while `work` runs. That exchange is one of the three above, and `work` calls only Ops, on other rows. A
  // dispatch here leaves the arrivals of the one before it in place; that one is then combined here, and this one next.
  virtual void overlap(const std::function<void()>& exchange, const std::function<void()>& work) {
    exchange();
    work();
  }

  // Joins every rank's `inputs` [rows][hidden] in every rank's `joined`. At most once a step.
  virtual void gather_rows(const Bf16* inputs, const RowCounts& rows, Bf16* joined) = 0;

  // Sends this rank's columns of every row, `shard` [rows][vocabulary_shard], to the row's owner, which ends up with
  // whole rows in `logits` [max_samples][ranks * vocabulary_shard]. No owner has more than `most` rows. At
  // most once a step.
  virtual void scatter_logits(const float* shard, const Owner* owners, int rows, const RowCounts& most,
                              float* logits) = 0;

  // Writes the tokens that this rank chose into every rank's `last_tokens`, then synchronises. Every step ends with
  // this.
  virtual void share_tokens(const SampleBatch& samples, TokenId* last_tokens) = 0;

  // The two moves of a switch. Neither waits for peers: the caller synchronises before and after. Blocks are multiples
  // of 32 bytes. A rank with links reaches no other's memory: it copies blocks only to itself, and swaps them over
  // those.
  virtual Links* links() { return nullptr; }

  // `blocks` is [groups][ranks] blocks. Block (g, s) of rank r trades places with block (g, r) of rank s.
  virtual void transpose_blocks(std::byte* blocks, int groups, std::size_t block_bytes) = 0;

  virtual void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes,
                           const BlockCopy* copies, int count) = 0;
};

}  // namespace moebius
