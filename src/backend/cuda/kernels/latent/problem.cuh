// What the kernels of absorbed attention are given, and where they leave their results.
//
// A unit's lines are its rows' heads. If they are more than a block takes, its neighbours in the grid take the rest.
// A unit that spans stretches leaves a partial result in each.
#pragma once

#include "backend/cuda/kernels/latent/stretches.cuh"

namespace moebius::cuda::latent {

// A stretch has at most one unit's first part and one other.
__device__ inline int first_partial(int stretch, bool is_first_part, int unit_lines) {
  return ((2 * stretch) + (is_first_part ? 1 : 0)) * unit_lines;
}

struct Problem {
  Layer layer;
  Units units;
  AbsorbedBuffers buffers;
  int stages;

  __device__ int tokens_seen(int context) const {
    return layer.mixer.indexer.tokens > 0 ? min(context, layer.mixer.indexer.tokens) : context;
  }
  __device__ Range rows_of(int unit) const { return units.rows(layer.batch, unit); }
  __device__ Range lines_of(Range rows) const {
    return {(rows.first - units.run.rows.first) * layer.mixer.query_heads, rows.count * layer.mixer.query_heads};
  }
  constexpr int unit_lines() const { return units.most_rows * layer.mixer.query_heads; }
};

template <int kTokens>
struct StepCounter {
  const Problem& problem;

  __device__ int operator()(int unit) const {
    return ceil_div(problem.tokens_seen(context_of(problem.layer.batch, problem.rows_of(unit))), kTokens);
  }
};

// The block's stretch, in steps of kTokens. One block also lists the splits: by unit, or if there are fewer stretches,
// by the one in which each begins.
template <int kTokens, int kOverhead>
__device__ Stretch<kOverhead, StepCounter<kTokens>> divide_work(const Problem& problem) {
  const Stretch<kOverhead, StepCounter<kTokens>> stretch(problem.units.count(), {problem});
  if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) {
    const bool by_unit = problem.units.count() <= gridDim.y;
    for (int index = threadIdx.x; !by_unit && index < gridDim.y; index += blockDim.x) {
      problem.buffers.splits[index] = {};
    }
    __syncthreads();
    stretch.survey([&](int unit, Range stretches) {
      if (by_unit || stretches.count > 1) {
        problem.buffers.splits[by_unit ? unit : stretches.first] = {problem.lines_of(problem.rows_of(unit)), stretches};
      }
    });
  }
  return stretch;
}

// Returns the number of stretches.
int attend_with_wgmma(Queue& queue, Problem problem);

}  // namespace moebius::cuda::latent
