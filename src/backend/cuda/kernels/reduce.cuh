// Reductions and scans over a warp or a block. Every thread gets the result, and the order is fixed.
#pragma once

#include "backend/cuda/kernels/common.cuh"

namespace moebius::cuda {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned group of kLanes lanes.
template <int kLanes = 32, typename T, typename Combine>
__device__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Over the same groups. A NaN is the largest of all.
template <int kLanes>
__device__ float largest_magnitude(const Floats& values) {
  std::uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bits = max(bits, __float_as_uint(values.at[i]) & 0x7FFFFFFFU);
  }
  return __uint_as_float(reduce_lanes<kLanes>(bits, Max{}));
}

template <typename T, typename Combine>
__device__ T reduce_block(T value, T identity, Combine combine) {
  __shared__ T of_warp[32];
  value = reduce_lanes(value, combine);
  __syncthreads();  // the previous call's readers are done
  if (lane_index() == 0) {
    of_warp[warp_index()] = value;
  }
  __syncthreads();
  return reduce_lanes(lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : identity, combine);
}

struct Scan {
  int before;  // the sum over lower threads
  int total;
};

__device__ inline Scan scan_block(int value) {
  __shared__ int of_warp[32];
  int through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, through, distance);
    through += lane_index() >= distance ? lower : 0;
  }
  __syncthreads();
  if (lane_index() == 31) {
    of_warp[warp_index()] = through;
  }
  __syncthreads();
  const int sum = lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : 0;
  return {through - value + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? sum : 0),
          __reduce_add_sync(kAllLanes, sum)};
}

// Integers that compare as the floats they stand for.
__device__ inline std::uint32_t ordered_bits(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);  // -0 becomes 0
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}
__device__ inline float from_ordered_bits(std::uint32_t bits) {
  return __uint_as_float((bits & 0x80000000U) != 0 ? bits & 0x7FFFFFFFU : ~bits);
}

// NaN becomes very negative, and differences of the results never overflow.
__device__ inline float tamed(float value) { return fminf(fmaxf(value, -1e30F), 1e30F); }

}  // namespace moebius::cuda
