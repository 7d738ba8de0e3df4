// Tiles in shared memory, asynchronous copies into them, and the warp-wide tensor-core instructions of Ampere on.
//
// These wrappers are not CuTe's because some of those, such as ldmatrix's, do not tell the compiler that they touch
// memory, and our kernels mix them with ordinary loads and stores.
#pragma once

#include "backend/cuda/kernels/common.cuh"

namespace moebius::cuda {

using SharedAddress = std::uint32_t;

// The block's dynamic shared memory, aligned for swizzling. Launches ask for kSharedSlack bytes more than they use.
inline constexpr int kSharedSlack = 1024;
__device__ inline SharedAddress shared_base() {
  extern __shared__ uint4 dynamic_shared[];
  return (static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared)) + kSharedSlack - 1) &
         ~(kSharedSlack - 1U);
}

template <typename T>
__device__ T* shared_pointer(SharedAddress address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Where a row's vector lies in a tile of kRows rows. The tile is cut into slabs 64 columns wide, and vectors are
// permuted within each 128-byte row, so that neither rows nor columns collide in banks. It is also the layout that
// Hopper's copy engine and tensor cores call the 128-byte swizzle.
template <int kRows>
__device__ SharedAddress tile_offset(int row, int vector) {
  return ((vector >> 3) * kRows * 128) + (row * 128) + (((vector ^ row) & 7) * 16);
}

// From the address of one vector in an aligned tile to that of another, `rows` and `vectors` further on, provided that
// neither addition carries. With constant steps, addresses then share a few registers and need no arithmetic.
template <int kRows>
__device__ SharedAddress tile_step(SharedAddress address, int rows, int vectors) {
  return (address ^ (((vectors ^ rows) & 7) * 16)) + ((vectors >> 3) * kRows * 128) + (rows * 128);
}

// Copies a vector, or writes zeros without reading.
__device__ inline void copy_async(SharedAddress target, const void* source, bool read = true) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skip;\n}" ::"r"(target),
      "l"(source), "r"(int{read})
      : "memory");
}

__device__ inline void copy_word_async(SharedAddress target, const void* source, bool read = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(read ? 4 : 0) : "memory");
}

__device__ inline void copy_half_async(SharedAddress target, const void* source, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(read ? 8 : 0) : "memory");
}

// The same as copy_async for a stream that should not push everything else out of L2. Some versions of ptxas after 13.0
// miscompile this hint (IST-DASLab/marlin#44), so it is left out of code that a user's driver may compile.
__device__ inline void copy_async_once(SharedAddress target, const void* source, bool read) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3;\n}" ::"r"(target),
      "l"(source), "r"(int{read}), "l"(policy)
      : "memory");
#else
  copy_async(target, source, read);
#endif
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the last kPending.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline uint4 load_matrices(SharedAddress row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(SharedAddress row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

// In place of `= {}`, which for a long array becomes a loop, and so moves it from registers to memory.
template <int kCount>
__device__ void zero(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = 0.0F;
  }
}

// d[16 x 8] += a[16 x 16] * b[16 x 8]. A lane's d[0], d[1] are row lane / 4, columns 2 * (lane % 4) and the next;
// d[2], d[3] are eight rows lower.
__device__ inline void mma(float* d, uint4 a, std::uint32_t b_low, std::uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

}  // namespace moebius::cuda
