// A block's work on one row of the hidden state: summing a branch, adding it to the residual, and RMSNorm.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/reduce.cuh"
#include "device/operands.h"

namespace moebius::cuda {

inline constexpr int kMaxRowThreads = 512;

// A thread for each vector of a row, where that fits.
inline int row_threads(int hidden) { return std::min(round_up(hidden / 8, 32), kMaxRowThreads); }

// Bit i says whether term i of the row counts. The whole warp must call this.
__device__ inline unsigned terms_present(const Branch& branch, int row) {
  const int lane = lane_index();
  return __ballot_sync(
      kAllLanes, lane < branch.terms_per_row &&
                     (branch.present == nullptr || __ldcg(branch.present + (row * branch.terms_per_row) + lane) >= 0));
}

inline constexpr int kTermsAtOnce = 8;

// One vector of several terms, which are asked for together.
template <int kCount>
struct TermVectors {
  uint4 loaded[kCount];

  __device__ TermVectors(const Bf16* terms, unsigned present, int hidden, int vector) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      loaded[i] = (present >> i & 1U) != 0 ? load_vector(terms + (i * hidden), vector) : uint4{};
    }
  }

  __device__ Floats sum(Floats sum = {}) const {
#pragma unroll
    for (const uint4& term : loaded) {
      sum.add(Floats::of(term));
    }
    return sum;
  }
};

// Adds those of some consecutive terms whose bits are set in `present`.
__device__ inline Floats add_terms(Floats sum, const Bf16* terms, unsigned present, int hidden, int vector) {
#pragma unroll 1
  for (; present != 0; present >>= kTermsAtOnce, terms += kTermsAtOnce * hidden) {
    sum = TermVectors<kTermsAtOnce>(terms, present, hidden, vector).sum(sum);
  }
  return sum;
}

// A kernel for few rows asks for the first extra along with the terms, which saves a trip to memory. One for many rows
// has no registers to spare for that, and would spill them.
enum class Rows : std::uint8_t { kFew, kMany };

// In order, so that every rank that sums the same terms gets the same bits.
template <Rows kRows = Rows::kMany>
__device__ Floats sum_terms(const Branch& branch, unsigned present, int row, int hidden, int vector) {
  const Bf16* terms = row_of(branch.terms, row * branch.terms_per_row, hidden);
  if (branch.terms_per_row == 1 && branch.extras_per_row == 0) {
    return Floats::of(present != 0 ? load_vector(terms, vector) : uint4{});
  }
  const Bf16* extras = row_of(branch.extras, row, branch.extras_stride);
  if constexpr (kRows == Rows::kMany) {
    Floats sum = add_terms({}, terms, present, hidden, vector);
#pragma unroll 1
    for (int extra = 0; extra < branch.extras_per_row; ++extra) {
      sum.add(Floats::of(load_vector(row_of(extras, extra, hidden), vector)));
    }
    return sum;
  } else {
    const uint4 first_extra = branch.extras_per_row > 0 ? load_vector(extras, vector) : uint4{};
    Floats sum = TermVectors<kTermsAtOnce>(terms, present, hidden, vector).sum();
    sum = add_terms(sum, row_of(terms, kTermsAtOnce, hidden), present >> kTermsAtOnce, hidden, vector);
    sum.add(Floats::of(first_extra));
    return add_terms(sum, row_of(extras, 1, hidden), ((1U << branch.extras_per_row) - 1) >> 1U, hidden, vector);
  }
}

// For before await_inputs(): a norm's weights are never still in L2 from the previous step.
__device__ inline void prefetch_norm(const Norm& norm, int hidden) {
  if (threadIdx.x * 64 < hidden) {
    prefetch_line(norm.weight + (threadIdx.x * 64));
  }
}

// Makes `compute(vector)` the row's residual, and writes its norm.
template <typename Compute>
__device__ void write_hidden(const Hidden& state, const Norm& norm, int row, int hidden, Compute compute) {
  const int vectors = hidden / 8;
  float* residual = row_of(state.residual, row, hidden);
  Bf16* normed = row_of(state.normed, row, hidden);
  Floats first;
  uint4 first_weights{};
  float squares = 0.0F;
  if (threadIdx.x < vectors) {
    first_weights = load_vector(norm.weight, threadIdx.x);
  }
  for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
    const Floats x = compute(vector);
    x.store(residual, vector);
    squares += x.sum_of_squares();
    if (vector == threadIdx.x) {
      first = x;
    }
  }
  const float scale = rsqrtf((reduce_block(squares, 0.0F, Sum{}) / hidden) + norm.epsilon);
  if (threadIdx.x < vectors) {
    store_vector(normed, threadIdx.x, first.times(Floats::of(first_weights).plus(norm.offset), scale).packed());
  }
  for (int vector = threadIdx.x + blockDim.x; vector < vectors; vector += blockDim.x) {
    const Floats weights = Floats::of(load_vector(norm.weight, vector)).plus(norm.offset);
    store_vector(normed, vector, Floats::load(residual, vector).times(weights, scale).packed());
  }
}

// AddNorm on one row, with `branch` in place of the step's own.
template <Rows kRows = Rows::kMany>
__device__ void add_norm_row(const AddNorm& step, const Branch& branch, unsigned present, int row, int hidden) {
  write_hidden(step.hidden, step.norm, row, hidden, [&](int vector) {
    Floats x = Floats::load(row_of(step.hidden.residual, row, hidden), vector);
    x.add(sum_terms<kRows>(branch, present, row, hidden, vector), step.scale);
    return x;
  });
}
__device__ inline void add_norm_row(const AddNorm& step, const Branch& branch, int row, int hidden) {
  add_norm_row(step, branch, terms_present(branch, row), row, hidden);
}

}  // namespace moebius::cuda
