// What every kernel uses: launching, overlap with its neighbours, and vectors of eight numbers.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

#include "backend/cuda/queue.h"
#include "base/numbers.h"

namespace moebius::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

template <auto kKernel>
inline const bool kRegistered = register_kernel(reinterpret_cast<const void*>(kKernel));

template <typename... Parameters>
void launch_as(void (*kernel)(Parameters...), Queue& queue, const Launch& shape,
               std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  queue.launch(reinterpret_cast<const void*>(kernel), shape, pointers);
}

template <auto kKernel, typename... Arguments>
void launch(Queue& queue, const Launch& shape, const Arguments&... arguments) {
  static_cast<void>(&kRegistered<kKernel>);
  launch_as(kKernel, queue, shape, arguments...);
}

// Lets the next kernel start, once every block of this one has said so.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous kernel has finished. Some block of every kernel must, so that all earlier ones have too.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// Row `row` of a matrix that may have more than 2^31 elements.
template <typename T>
__device__ T* row_of(T* matrix, int row, int stride) {
  return matrix + (static_cast<std::int64_t>(row) * stride);
}

// Asks L2 for 128 bytes.
__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

__device__ inline std::uint32_t pack_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const std::uint32_t&>(pair);
}
__device__ inline float low_of(std::uint32_t pair) { return __uint_as_float(pair << 16U); }
__device__ inline float high_of(std::uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

// A vector is eight BF16 numbers: 16 bytes, the widest access a thread can make.
__device__ inline uint4 load_vector(const Bf16* row, int vector) { return reinterpret_cast<const uint4*>(row)[vector]; }
__device__ inline void store_vector(Bf16* row, int vector, uint4 value) {
  reinterpret_cast<uint4*>(row)[vector] = value;
}

struct Floats {
  float at[8] = {};

  __device__ static Floats load(const float* row, int vector) {
    const float4 a = reinterpret_cast<const float4*>(row)[2 * vector];
    const float4 b = reinterpret_cast<const float4*>(row)[(2 * vector) + 1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ static Floats of(uint4 v) {
    return {
        {low_of(v.x), high_of(v.x), low_of(v.y), high_of(v.y), low_of(v.z), high_of(v.z), low_of(v.w), high_of(v.w)}};
  }

  __device__ void store(float* row, int vector) const {
    reinterpret_cast<float4*>(row)[2 * vector] = {at[0], at[1], at[2], at[3]};
    reinterpret_cast<float4*>(row)[(2 * vector) + 1] = {at[4], at[5], at[6], at[7]};
  }
  __device__ uint4 packed() const {
    return {pack_pair(at[0], at[1]), pack_pair(at[2], at[3]), pack_pair(at[4], at[5]), pack_pair(at[6], at[7])};
  }

  __device__ void add(const Floats& other, float scale = 1.0F) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      at[i] += scale * other.at[i];
    }
  }
  __device__ float sum_of_squares() const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum += at[i] * at[i];
    }
    return sum;
  }
  __device__ Floats plus(float offset) const {
    Floats sum;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum.at[i] = at[i] + offset;
    }
    return sum;
  }
  // this * weights * scale
  __device__ Floats times(const Floats& weights, float scale) const {
    Floats product;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      product.at[i] = at[i] * scale * weights.at[i];
    }
    return product;
  }
};

}  // namespace moebius::cuda
