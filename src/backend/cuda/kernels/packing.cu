// The collective transport's kernels; collective/packer.h says what each computes. Each is launched alone: it has
// NCCL's kernel for a neighbour, which knows nothing of our overlap.
#include "backend/cuda/cuda_device.h"
#include "backend/cuda/kernels/norm.cuh"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;

__device__ Floats sum_of_shares(const Shares& shares, int row, int hidden, int vector) {
  Floats sum;
  for (int share = 0; share < shares.count; ++share) {
    sum.add(Floats::of(load_vector(row_of(shares.terms, (share * shares.rows) + row, hidden), vector)));
  }
  return sum;
}

__global__ __launch_bounds__(kMaxRowThreads) void sum_terms_kernel(const Branch branch, int hidden, Bf16* sums) {
  const int row = blockIdx.x;
  const unsigned present = terms_present(branch, row);
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    store_vector(row_of(sums, row, hidden), vector, sum_terms(branch, present, row, hidden, vector).packed());
  }
}

__global__ __launch_bounds__(kMaxRowThreads) void look_up_kernel(const Embedding embedding, Range shard, int hidden,
                                                                 Bf16* values) {
  const std::int32_t given = embedding.tokens[blockIdx.x];
  const int index = (given >= 0 ? given : embedding.last_tokens[last_token_of(given)]) - shard.first;
  const bool is_here = index >= 0 && index < shard.count;
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    store_vector(row_of(values, blockIdx.x, hidden), vector,
                 is_here ? load_vector(row_of(embedding.shard, index, hidden), vector) : uint4{});
  }
}

__global__ __launch_bounds__(kMaxRowThreads) void sum_shares_kernel(const Shares shares, int hidden, Bf16* sums) {
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    store_vector(row_of(sums, blockIdx.x, hidden), vector, sum_of_shares(shares, blockIdx.x, hidden, vector).packed());
  }
}

__global__ __launch_bounds__(kMaxRowThreads) void add_shares_kernel(const AddNorm step, const Shares shares,
                                                                    bool replaces, int hidden) {
  const int row = blockIdx.x;
  write_hidden(step.hidden, step.norm, row, hidden, [&](int vector) {
    Floats x = replaces ? Floats{} : Floats::load(row_of(step.hidden.residual, row, hidden), vector);
    x.add(sum_of_shares(shares, row, hidden, vector), step.scale);
    return x;
  });
}

__device__ int flat_index() { return (blockIdx.x * kThreads) + threadIdx.x; }

__global__ void keep_experts_kernel(std::int32_t* experts, int count, int rank, int ranks) {
  if (const int i = flat_index(); i < count) {
    const std::int32_t expert = experts[i];
    experts[i] = expert >= 0 && expert % ranks == rank ? expert / ranks : -1;
  }
}

__device__ void copy_columns(const float* source, float* target, int columns) {
  for (int vector = threadIdx.x; vector < columns / 8; vector += blockDim.x) {
    Floats::load(source, vector).store(target, vector);
  }
}

__global__ __launch_bounds__(kMaxRowThreads) void pack_logits_kernel(const LogitRound round, int columns,
                                                                     const float* shard, float* packed) {
  const Owner owner = round.owners[blockIdx.x];
  if (const int place = round.place_of(owner); place >= 0) {
    copy_columns(row_of(shard, blockIdx.x, columns),
                 row_of(packed, (owner.rank * round.indices.count) + place, columns), columns);
  }
}

// The grid is [row][rank that sent the columns].
__global__ __launch_bounds__(kMaxRowThreads) void unpack_logits_kernel(const LogitRound round, int columns, int rank,
                                                                       const float* packed, float* logits) {
  const Owner owner = round.owners[blockIdx.x];
  if (const int place = round.place_of(owner); place >= 0 && owner.rank == rank) {
    copy_columns(row_of(packed, (blockIdx.y * round.indices.count) + place, columns),
                 row_of(logits, (owner.index * gridDim.y) + blockIdx.y, columns), columns);
  }
}

__global__ void pack_tokens_kernel(const SampleBatch samples, int max_samples, TableWrite* writes) {
  const int count = samples.max_count == 0 ? 0 : *samples.count;
  if (const int i = flat_index(); i < max_samples) {
    writes[i] = i < count ? TableWrite{samples.samples[i].slot, samples.chosen[i].token} : TableWrite{-1, 0};
  }
}

__global__ void unpack_tokens_kernel(const TableWrite* writes, int count, TokenId* last_tokens) {
  if (const int i = flat_index(); i < count && writes[i].index >= 0) {
    last_tokens[writes[i].index] = writes[i].value;
  }
}

class CudaPacker final : public Packer {
 public:
  CudaPacker(Queue& queue, const RankMemory& memory, int rank)
      : queue_(queue),
        memory_(memory),
        rank_(rank),
        ranks_(memory.dimensions.ranks),
        hidden_(memory.dimensions.hidden),
        shard_(memory.dimensions.vocabulary_shard) {}

  void sum_terms(const Branch& branch, int rows, Bf16* sums) override {
    memory_.check_own({branch.terms, branch.present});
    launch<sum_terms_kernel>(queue_, block_a_row(rows), branch, hidden_, sums);
  }

  void look_up(const Embedding& embedding, int rows, Bf16* values) override {
    memory_.check_own({embedding.shard, embedding.tokens, embedding.last_tokens});
    launch<look_up_kernel>(queue_, block_a_row(rows), embedding, Range{rank_ * shard_, shard_}, hidden_, values);
  }

  void sum_shares(const Shares& shares, Bf16* sums) override {
    launch<sum_shares_kernel>(queue_, block_a_row(shares.rows), shares, hidden_, sums);
  }

  void add_norm(const AddNorm& step, const Shares& shares, bool replaces) override {
    memory_.check_own({step.hidden.residual, step.hidden.normed, step.norm.weight});
    launch<add_shares_kernel>(queue_, block_a_row(step.hidden.rows), step, shares, replaces, hidden_);
  }

  void keep_own_experts(std::int32_t* experts, int count) override {
    launch<keep_experts_kernel>(queue_, thread_each(count), experts, count, rank_, ranks_);
  }

  void pack_logits(const LogitRound& round, const float* shard, float* packed) override {
    memory_.check_own({round.owners, shard});
    launch<pack_logits_kernel>(queue_, {.grid = dim3(round.rows), .threads = kMaxRowThreads, .alone = true}, round,
                               shard_, shard, packed);
  }

  void unpack_logits(const LogitRound& round, const float* packed, float* logits) override {
    memory_.check_own({logits});
    launch<unpack_logits_kernel>(queue_, {.grid = dim3(round.rows, ranks_), .threads = kMaxRowThreads, .alone = true},
                                 round, shard_, rank_, packed, logits);
  }

  void pack_tokens(const SampleBatch& samples, TableWrite* writes) override {
    memory_.check_own({samples.samples, samples.count, samples.chosen});
    const int max_samples = memory_.dimensions.max_samples;
    launch<pack_tokens_kernel>(queue_, thread_each(max_samples), samples, max_samples, writes);
  }

  void unpack_tokens(const TableWrite* writes, int count, TokenId* last_tokens) override {
    memory_.check_own({last_tokens});
    launch<unpack_tokens_kernel>(queue_, thread_each(count), writes, count, last_tokens);
  }

  // With no distance between arenas, every rank is this one.
  void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes, const BlockCopy* copies,
                   int count) override {
    memory_.check_own({sources, targets, copies});
    cuda::copy_blocks(queue_, {.rank = rank_, .ranks = ranks_, .stride_bytes = 0}, sources, targets, block_bytes,
                      copies, count);
  }

 private:
  [[nodiscard]] Launch block_a_row(int rows) const {
    return {.grid = dim3(rows), .threads = row_threads(hidden_), .alone = true};
  }
  static Launch thread_each(int count) {
    return {.grid = dim3(ceil_div(count, kThreads)), .threads = kThreads, .alone = true};
  }

  Queue& queue_;
  const RankMemory& memory_;
  int rank_;
  int ranks_;
  int hidden_;
  int shard_;  // of the vocabulary
};

}  // namespace

std::unique_ptr<Packer> make_packer(Queue& queue, const RankMemory& memory, int rank) {
  return std::make_unique<CudaPacker>(queue, memory, rank);
}

}  // namespace moebius::cuda
