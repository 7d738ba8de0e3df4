#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/kernels/gemm/narrow.cuh"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 16;  // of a thread

constexpr int threads_per_row(int columns) { return round_up(columns, kLongestRun) / kColumns; }

__global__ __launch_bounds__(kThreads) void narrow_kernel(const NarrowRows job) {
  const auto [inputs, rows, columns, run, outputs, early] = job;
  release_next_kernel();
  const int thread = (blockIdx.x * kThreads) + threadIdx.x;
  const int row = thread / threads_per_row(columns);
  const int column = thread % threads_per_row(columns) * kColumns;
  const bool exists = row < rows && column < columns;
  if (!early || blockIdx.x == gridDim.x - 1) {
    await_inputs();
  }
  Floats values[2];
  float largest = 0.0F;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    values[half] = Floats::of(
        exists ? __ldcg(reinterpret_cast<const uint4*>(row_of(inputs, row, columns) + column) + half) : uint4{});
#pragma unroll
    for (const float value : values[half].at) {
      largest = fmaxf(largest, fabsf(value));
    }
  }
  for (int distance = 1; distance < run / kColumns; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (!exists) {
    return;
  }
  const Narrowing narrowing(largest);
  const auto word = [&](int index) {
    const float* four = values[index / 2].at + (index % 2 * 4);
    return narrowing.pair(four[0], four[1]) | (std::uint32_t{narrowing.pair(four[2], four[3])} << 16U);
  };
  std::byte* target = row_of(reinterpret_cast<std::byte*>(outputs), row, fp8_row_bytes(columns, run));
  *reinterpret_cast<uint4*>(target + column) = {word(0), word(1), word(2), word(3)};
  if (column % run == 0) {
    reinterpret_cast<float*>(target + columns)[column / run] = narrowing.scale();
  }
}

}  // namespace

void narrow_rows(Queue& queue, const NarrowRows& narrowing) {
  const auto blocks =
      static_cast<unsigned>(ceil_div(std::int64_t{narrowing.rows} * threads_per_row(narrowing.columns), kThreads));
  launch<narrow_kernel>(queue, {blocks + (narrowing.early && blocks > 0 ? 1 : 0), kThreads},
                        narrowing);  // one more, to wait
}

}  // namespace moebius::cuda
