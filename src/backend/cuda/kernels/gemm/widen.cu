// Widening a whole quantized matrix, for a product with so many rows that doing it for every tile would cost more.
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/gemm/gemm.h"
#include "base/packed_values.h"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = kBand / 2;        // of a thread, in one row; they share their scales
constexpr int kAcross = kThreads / kBand;  // threads, so that a block takes one band
constexpr int kBlockColumns = kAcross * kColumns;

template <Element kElement>
__global__ __launch_bounds__(kThreads) void widen_kernel(const __grid_constant__ Matrix matrix, Bf16* outputs) {
  const int row = (blockIdx.y * kBand) + (threadIdx.x / kAcross);
  const int column = (blockIdx.x * kBlockColumns) + (threadIdx.x % kAcross * kColumns);
  if (row >= matrix.rows || column >= matrix.columns) {
    return;
  }
  const Packed& packed = matrix.packed;
  const GroupScale group = load_scale(packed, row, column);
  const float factor = packed.row_scales.data != nullptr ? row_scale(packed, row) : 1.0F;
  const uint4 piece = item_of<uint4>(packed.codes, row, column, row % kBand);
  const bool second = column % kBand != 0;
#pragma unroll
  for (int vector = 0; vector < 2; ++vector) {
    const std::uint32_t early = vector == 0 ? piece.x : (kElement == Element::kFp8 ? piece.z : piece.y);
    const std::uint32_t late = vector == 1 ? piece.w : (kElement == Element::kFp8 ? piece.y : piece.z);
    Floats values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t code = kElement == Element::kFp8 ? (i < 4 ? early : late) >> (i % 4 * 8) & 255U
                                                           : (second ? late : early) >> nibble_shift(i) & 15U;
      values.at[i] = decode(kElement, code, group.zero) * group.scale * factor;
    }
    store_vector(row_of(outputs, row, matrix.columns) + column, vector, values.packed());
  }
}

}  // namespace

Matrix widen_matrix(Queue& queue, const Matrix& matrix, Bf16* outputs) {
  const Launch shape{.grid = dim3(ceil_div(matrix.columns, kBlockColumns), ceil_div(matrix.rows, kBand)),
                     .threads = kThreads,
                     .alone = true};
  switch (traits_of(matrix.packed.format.encoding).element) {
    case Element::kFp8:
      launch<widen_kernel<Element::kFp8>>(queue, shape, matrix, outputs);
      break;
    case Element::kFp4:
      launch<widen_kernel<Element::kFp4>>(queue, shape, matrix, outputs);
      break;
    default:
      launch<widen_kernel<Element::kInt4>>(queue, shape, matrix, outputs);
  }
  return {outputs, matrix.rows, matrix.columns, matrix.columns};
}

}  // namespace moebius::cuda
