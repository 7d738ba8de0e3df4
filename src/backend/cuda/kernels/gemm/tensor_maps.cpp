#include "backend/cuda/kernels/gemm/tensor_maps.h"

#include <array>

#include "backend/cuda/api.h"

namespace moebius::cuda {
namespace {

struct MapAxis {
  std::int64_t size;
  std::int64_t stride_bytes;
  int box;
};

// The fastest axis comes first.
CUtensorMap encode_map(const void* data, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                       std::initializer_list<MapAxis> axes) {
  constexpr std::size_t kMostAxes = 5;
  std::array<cuuint64_t, kMostAxes> sizes{};
  std::array<cuuint64_t, kMostAxes> strides{};
  std::array<cuuint32_t, kMostAxes> box{};
  for (std::size_t i = 0; const MapAxis& axis : axes) {
    sizes.at(i) = axis.size;
    strides.at(i) = axis.stride_bytes;
    box.at(i++) = axis.box;
  }
  constexpr std::array<cuuint32_t, kMostAxes> kDense{1, 1, 1, 1, 1};
  CUtensorMap map;
  must(MOEBIUS_DRIVER(cuTensorMapEncodeTiled)(
      &map, type, axes.size(), const_cast<void*>(data),  // NOLINT(*-const-cast): the driver only notes the address
      sizes.data(), &strides[1], box.data(), kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace

CUtensorMap map_bf16(const Matrix& matrix, int experts, int box_rows) {
  const std::int64_t row_bytes = std::int64_t{2} * matrix.stride;
  return encode_map(
      matrix.data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B,
      {{matrix.columns, 2, 64}, {matrix.rows, row_bytes, box_rows}, {experts, row_bytes * matrix.rows, 1}});
}

CUtensorMap map_codes(const Matrix& matrix, int experts, int box_pieces) {
  const Plane& codes = matrix.packed.codes;
  return encode_map(codes.data, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE,
                    {{32, 4, 32},
                     {matrix.columns / codes.run, codes.run_stride, box_pieces},
                     {kBand / 8, 128, kBand / 8},
                     {ceil_div(matrix.rows, kBand), codes.band_stride, 64 / kBand},
                     {experts, experts > 1 ? codes.expert_stride : 16, 1}});
}

}  // namespace moebius::cuda
