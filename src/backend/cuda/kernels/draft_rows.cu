// What a draft layer does to whole rows.
#include "backend/cuda/kernels/drafts.h"
#include "backend/cuda/kernels/norm.cuh"

namespace moebius::cuda {
namespace {

constexpr int kSpreadThreads = 256;

__global__ void scatter_rows_kernel(const Hidden from, const std::int32_t* rows, const Hidden to, int hidden) {
  release_next_kernel();
  const int row = rows[blockIdx.x];
  await_inputs();
  for (int vector = threadIdx.x; row >= 0 && vector < hidden / 8; vector += blockDim.x) {
    store_vector(row_of(to.normed, row, hidden), vector, load_vector(row_of(from.normed, blockIdx.x, hidden), vector));
    Floats::load(row_of(from.residual, blockIdx.x, hidden), vector).store(row_of(to.residual, row, hidden), vector);
  }
}

// A thread writes only the vectors that it reads, so a row may stay in its place.
__global__ __launch_bounds__(kMaxRowThreads) void copy_rows_kernel(const __grid_constant__ RowCopy copy, int hidden) {
  release_next_kernel();
  const int row = blockIdx.x;
  const bool norms = copy.norm.weight != nullptr;
  const auto load = [&](int vector) {
    return copy.from != nullptr ? Floats::of(load_vector(row_of(copy.from, row, copy.from_stride), vector))
                                : Floats::load(row_of(copy.from_residual, row, hidden), vector);
  };
  if (norms) {
    prefetch_norm(copy.norm, hidden);
  }
  await_inputs();
  float scale = 1.0F;
  if (norms) {
    float squares = 0.0F;
    for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
      squares += load(vector).sum_of_squares();
    }
    scale = rsqrtf((reduce_block(squares, 0.0F, Sum{}) / hidden) + copy.norm.epsilon);
  }
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    const Floats raw = load(vector);
    const Floats normed =
        norms ? raw.times(Floats::of(load_vector(copy.norm.weight, vector)).plus(copy.norm.offset), scale) : raw;
    store_vector(row_of(copy.to, row, copy.to_stride), vector, normed.packed());
    if (copy.to_residual != nullptr && copy.residual_is_normed) {
      normed.store(row_of(copy.to_residual, row, hidden), vector);
    } else if (copy.to_residual != nullptr) {
      raw.store(row_of(copy.to_residual, row, hidden), vector);
    }
  }
}

// The grid is [some columns][row].
__global__ __launch_bounds__(kSpreadThreads) void spread_kernel(const LogitSpread spread, int shard) {
  release_next_kernel();
  const int token = (blockIdx.x * kSpreadThreads) + threadIdx.x;
  const int column = token < shard ? spread.columns[token] : -1;
  await_inputs();
  if (token < shard) {
    row_of(spread.logits, blockIdx.y, shard)[token] =
        column < 0 ? LogitSpread::kUnscored : row_of(spread.scores, blockIdx.y, spread.width)[column];
  }
}

}  // namespace

void scatter_rows(Queue& queue, const Hidden& from, const std::int32_t* rows, const Hidden& to, int hidden) {
  launch<scatter_rows_kernel>(queue, {from.rows, row_threads(hidden)}, from, rows, to, hidden);
}

void copy_rows(Queue& queue, const RowCopy& copy, int hidden) {
  launch<copy_rows_kernel>(queue, {copy.rows, row_threads(hidden)}, copy, hidden);
}

void spread_logits(Queue& queue, const LogitSpread& spread, int shard) {
  launch<spread_kernel>(queue, {dim3(ceil_div(shard, kSpreadThreads), spread.rows), kSpreadThreads}, spread, shard);
}

}  // namespace moebius::cuda
