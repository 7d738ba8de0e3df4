#include "backend/cuda/kernels/norm.cuh"
#include "sum.h"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void sum_kernel(const Branch branch, int hidden, Bf16* sums) {
  release_next_kernel();
  const int row = blockIdx.y;
  const int vector = (blockIdx.x * kThreads) + threadIdx.x;
  await_inputs();
  const unsigned present = terms_present(branch, row);
  if (vector < hidden / 8) {
    store_vector(row_of(sums, row, hidden), vector, sum_terms(branch, present, row, hidden, vector).packed());
  }
}

}  // namespace

void sum_branch(Queue& queue, const Branch& branch, int rows, int hidden, Bf16* sums) {
  launch<sum_kernel>(queue, {dim3(ceil_div(hidden / 8, kThreads), rows), kThreads}, branch, hidden, sums);
}

}  // namespace moebius::cuda
