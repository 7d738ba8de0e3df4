#include "backend/cuda/kernels/gemm/tensor_maps.h"

#include <array>
#include <cstdint>
#include <vector>

#include "backend/cuda/api.h"
#include "backend/cuda/kernels/gemm/row_maps.h"
#include "base/random.h"

namespace moebius::cuda {
namespace {

struct MapAxis {
  std::int64_t size = 0;
  std::int64_t stride_bytes = 0;
  int box = 0;

  bool operator==(const MapAxis&) const = default;
};

constexpr std::size_t kMostAxes = 5;

struct MapShape {
  const void* data = nullptr;
  CUtensorMapDataType type{};
  CUtensorMapSwizzle swizzle{};
  std::array<MapAxis, kMostAxes> axes{};  // the fastest first, and then unused ones

  bool operator==(const MapShape&) const = default;
};

CUtensorMap encode_map(const MapShape& shape) {
  std::array<cuuint64_t, kMostAxes> sizes{};
  std::array<cuuint64_t, kMostAxes> strides{};
  std::array<cuuint32_t, kMostAxes> box{};
  std::size_t axes = 0;
  for (; axes < kMostAxes && shape.axes.at(axes).box > 0; ++axes) {
    sizes.at(axes) = shape.axes.at(axes).size;
    strides.at(axes) = shape.axes.at(axes).stride_bytes;
    box.at(axes) = shape.axes.at(axes).box;
  }
  constexpr std::array<cuuint32_t, kMostAxes> kDense{1, 1, 1, 1, 1};
  void* data = const_cast<void*>(shape.data);  // NOLINT(*-const-cast): the driver only notes the address
  CUtensorMap map;
  must(MOEBIUS_DRIVER(cuTensorMapEncodeTiled)(&map, shape.type, axes, data, sizes.data(), &strides[1], box.data(),
                                              kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, shape.swizzle,
                                              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// Each rank's thread keeps those that it has made. A new one takes the place of any with the same hash.
CUtensorMap remembered_map(const MapShape& shape) {
  struct Entry {
    CUtensorMap map{};
    MapShape shape;
  };
  thread_local std::vector<Entry> entries(4096);
  auto hash = static_cast<std::uint64_t>(reinterpret_cast<std::uintptr_t>(shape.data));
  for (const MapAxis& axis : shape.axes) {
    hash = mix_seed(hash, (axis.size * 256) + axis.box);
  }
  Entry& entry = entries[hash % entries.size()];
  if (entry.shape != shape) {
    entry = {encode_map(shape), shape};
  }
  return entry.map;
}

}  // namespace

CUtensorMap map_bf16(const Matrix& matrix, int experts, int box_rows) {
  const std::int64_t row_bytes = std::int64_t{2} * matrix.stride;
  return remembered_map(
      {matrix.data,
       CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
       CU_TENSOR_MAP_SWIZZLE_128B,
       {{{matrix.columns, 2, 64}, {matrix.rows, row_bytes, box_rows}, {experts, row_bytes * matrix.rows, 1}}}});
}

CUtensorMap map_codes(const Matrix& matrix, int experts, int box_pieces) {
  const Plane& codes = matrix.packed.codes;
  return remembered_map({codes.data,
                         CU_TENSOR_MAP_DATA_TYPE_UINT32,
                         CU_TENSOR_MAP_SWIZZLE_NONE,
                         {{{32, 4, 32},
                           {matrix.columns / codes.run, codes.run_stride, box_pieces},
                           {kBand / 8, 128, kBand / 8},
                           {ceil_div(matrix.rows, kBand), codes.band_stride, 64 / kBand},
                           {experts, experts > 1 ? codes.expert_stride : 16, 1}}}});
}

CUtensorMap map_eight_rows(const void* data, int columns) {
  return remembered_map({data,
                         CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                         CU_TENSOR_MAP_SWIZZLE_128B,
                         {{{64, 2, 64}, {8, std::int64_t{2} * columns, 8}, {INT32_MAX, 128, columns / 64}}}});
}

}  // namespace moebius::cuda
