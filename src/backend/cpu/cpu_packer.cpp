#include "backend/cpu/cpu_packer.h"

#include <algorithm>
#include <span>

#include "backend/cpu/rows.h"
#include "base/error.h"

namespace moebius::cpu {
namespace {

class CpuPacker final : public Packer {
 public:
  explicit CpuPacker(Rank& rank)
      : rank_(rank),
        ranks_(rank.dimensions.ranks),
        width_(rank.dimensions.hidden),
        shard_(rank.dimensions.vocabulary_shard) {}

  void sum_terms(const Branch& branch, int rows, Bf16* sums) override {
    for_each_row(rows, [&](int row, std::span<float> sum) {
      cpu::sum_terms(branch, row, sum);
      narrow(sum, row_of(sums, row, width_));
    });
  }

  void look_up(const Embedding& embedding, int rows, Bf16* values) override {
    rank_.thread_pool.for_each(rows, kLightRows, [&](int row, int /*thread*/) {
      if (const TokenId token = token_at(embedding, row); token / shard_ == rank_.index) {
        std::copy_n(row_of(embedding.shard, token % shard_, width_), width_, row_of(values, row, width_));
      } else {
        std::fill_n(row_of(values, row, width_), width_, Bf16{});
      }
    });
  }

  void sum_shares(const Shares& shares, Bf16* sums) override {
    for_each_row(shares.rows, [&](int row, std::span<float> sum) {
      sum_row(shares, row, sum);
      narrow(sum, row_of(sums, row, width_));
    });
  }

  void add_norm(const AddNorm& step, const Shares& shares, bool replaces) override {
    for_each_row(step.hidden.rows, [&](int row, std::span<float> sum) {
      sum_row(shares, row, sum);
      if (replaces) {
        std::fill_n(row_of(step.hidden.residual, row, width_), width_, 0.0F);
      }
      add_and_norm(step, row, sum);
    });
  }

  void keep_own_experts(std::int32_t* experts, int count) override {
    for (std::int32_t& expert : std::span(experts, count)) {
      expert = expert >= 0 && expert % ranks_ == rank_.index ? expert / ranks_ : -1;
    }
  }

  void pack_logits(const LogitRound& round, const float* shard, float* packed) override {
    rank_.thread_pool.run(round.rows, [&](int row, int /*thread*/) {
      const Owner owner = round.owners[row];
      if (const int place = round.place_of(owner); place >= 0) {
        std::copy_n(row_of(shard, row, shard_), shard_,
                    row_of(packed, (owner.rank * round.indices.count) + place, shard_));
      }
    });
  }

  void unpack_logits(const LogitRound& round, const float* packed, float* logits) override {
    rank_.thread_pool.run(round.rows, [&](int row, int /*thread*/) {
      const Owner owner = round.owners[row];
      const int place = round.place_of(owner);
      for (int peer = 0; peer < ranks_ && place >= 0 && owner.rank == rank_.index; ++peer) {
        std::copy_n(row_of(packed, (peer * round.indices.count) + place, shard_), shard_,
                    row_of(logits, (owner.index * ranks_) + peer, shard_));
      }
    });
  }

  void pack_tokens(const SampleBatch& samples, TableWrite* writes) override {
    const int count = samples.max_count == 0 ? 0 : *samples.count;
    for (int i = 0; i < rank_.dimensions.max_samples; ++i) {
      writes[i] = i < count ? TableWrite{samples.samples[i].slot, samples.chosen[i].token} : TableWrite{.index = -1};
    }
  }

  void unpack_tokens(const TableWrite* writes, int count, TokenId* last_tokens) override {
    for (const TableWrite& write : std::span(writes, count)) {
      if (write.index >= 0) {
        last_tokens[write.index] = write.value;
      }
    }
  }

  void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes, const BlockCopy* copies,
                   int count) override {
    check(std::ranges::count(std::span(copies, count), rank_.index, &BlockCopy::rank) == count,
          "a rank with links copies blocks only to itself");
    rank_.thread_pool.for_each(count, 64, [&](int i, int /*thread*/) {
      std::copy_n(sources + (copies[i].source * block_bytes), block_bytes, targets + (copies[i].target * block_bytes));
    });
  }

 private:
  // Gives `body` room for a row.
  template <typename Body>
  void for_each_row(int rows, const Body& body) {
    rank_.thread_pool.for_each(rows, kLightRows, [&](int row, int thread) {
      body(row, std::span(rank_.workspace.scratch[thread].row, width_));
    });
  }

  void sum_row(const Shares& shares, int row, std::span<float> sum) const {
    std::ranges::fill(sum, 0.0F);
    for (int share = 0; share < shares.count; ++share) {
      const Bf16* terms = row_of(shares.terms, (share * shares.rows) + row, width_);
      std::transform(sum.begin(), sum.end(), terms, sum.begin(), [](float x, Bf16 term) { return x + to_float(term); });
    }
  }

  Rank& rank_;
  int ranks_;
  int width_;
  int shard_;  // of the vocabulary
};

}  // namespace

std::unique_ptr<Packer> make_packer(Rank& rank) { return std::make_unique<CpuPacker>(rank); }

}  // namespace moebius::cpu
