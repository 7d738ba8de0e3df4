#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/rows.h"

namespace moebius::cuda {
namespace {

// Which terms are present was settled before the GEMM that makes them. With one block a multiprocessor there are
// registers enough to ask for all of them at once.
template <Rows kRows>
__global__ __launch_bounds__(kMaxRowThreads, kRows == Rows::kFew ? 1 : 2) void add_norm_kernel(const AddNorm step,
                                                                                               int hidden) {
  release_next_kernel();
  prefetch_norm(step.norm, hidden);
  const unsigned present = terms_present(step.branch, blockIdx.x);
  await_inputs();
  add_norm_row<kRows>(step, step.branch, present, blockIdx.x, hidden);
}

__global__ void select_kernel(const Hidden from, const std::int32_t* rows, const Hidden to, int hidden) {
  release_next_kernel();
  const int row = rows[blockIdx.x];
  await_inputs();
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    store_vector(row_of(to.normed, blockIdx.x, hidden), vector, load_vector(row_of(from.normed, row, hidden), vector));
    if (to.residual != nullptr) {
      Floats::load(row_of(from.residual, row, hidden), vector).store(row_of(to.residual, blockIdx.x, hidden), vector);
    }
  }
}

}  // namespace

void add_norm(Queue& queue, const AddNorm& step, int hidden) {
  const Launch shape{step.hidden.rows, row_threads(hidden)};
  if (step.hidden.rows * shape.threads <= queue.multiprocessors() * kMaxRowThreads) {
    launch<add_norm_kernel<Rows::kFew>>(queue, shape, step, hidden);
  } else {
    launch<add_norm_kernel<Rows::kMany>>(queue, shape, step, hidden);
  }
}

void select_rows(Queue& queue, const Hidden& from, const std::int32_t* rows, const Hidden& to, int hidden) {
  launch<select_kernel>(queue, {to.rows, row_threads(hidden)}, from, rows, to, hidden);
}

}  // namespace moebius::cuda
