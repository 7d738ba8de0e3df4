// Hopper's asynchronous machinery: barriers in shared memory, the copy engine, and warpgroup-wide tensor-core
// instructions. Kernels that use it only trap on other architectures.
//
// The tensor-core instructions, which come in a version for each width and number format, are CuTe's. The barriers and
// copies are ours, as in mma.cuh.
#pragma once

#include <cuda.h>

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // or a width such as 48 would silently become 16
#include <cute/layout.hpp>
// After layout.hpp, which it needs and does not include.
#include <cute/arch/mma_sm90.hpp>
#include <type_traits>
#include <utility>

#include "backend/cuda/kernels/mma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace moebius::cuda {

inline constexpr int kWarpgroup = 128;

// Completes a phase whenever its arrivals, and the bytes they announced, are all in.
struct Barrier {
  SharedAddress address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Arrives when this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  __device__ void wait(int parity) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A thread's place in a ring of buffers, each with a barrier for "filled" and one for "drained".
template <int kStages>
struct Ring {
  static constexpr int kBytes = kStages * 16;

  SharedAddress barriers;
  int stage = 0;
  int lap = 0;

  __device__ void init(int fillers, int drainers) const {
    for (int i = 0; i < kStages; ++i) {
      filled(i).init(fillers);
      drained(i).init(drainers);
    }
  }
  __device__ Barrier filled(int i) const { return {barriers + (i * 16)}; }
  __device__ Barrier drained(int i) const { return {barriers + (i * 16) + 8}; }
  __device__ void await_filled() const { filled(stage).wait(lap); }
  __device__ void await_drained() const { drained(stage).wait(lap ^ 1); }  // passes at once on the first lap
  // A warp counts as one drainer.
  __device__ void drain(int i) const {
    if (lane_index() == 0) {
      drained(i).arrive();
    }
  }
  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

// Orders ordinary accesses to shared memory before those of the copy engine and tensor cores.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kWarpgroup) : "memory");
}

// Lets the compiler see that a value is the same across a warp, which keeps descriptors in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warpgroup_index() { return uniform(threadIdx.x / kWarpgroup); }

// True in one lane of a warp. The compiler knows that, and so issues copies from it without looping over lanes.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Copies a box of a three-dimensional tensor; whatever lies outside the tensor reads as zero.
__device__ inline void copy_box(SharedAddress target, const CUtensorMap* map, int x, int y, int z, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(target),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(done.address)
      : "memory");
}

// The same for a box of map_codes.
__device__ inline void copy_codes(SharedAddress target, const CUtensorMap* map, int piece, int band, int expert,
                                  Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %2, %4, %5}], "
      "[%6];" ::"r"(target),
      "l"(map), "r"(0), "r"(piece), "r"(band), "r"(expert), "r"(done.address)
      : "memory");
}

// Has the copy engine store a multiple of 16 bytes.
__device__ inline void store_bulk(void* target, SharedAddress source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\ncp.async.bulk.commit_group;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}
// Until this thread's have read their sources, or are done.
__device__ inline void await_bulk_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void await_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// The inverse of load_matrices.
__device__ inline void store_matrices(SharedAddress row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m.x), "r"(m.y),
               "r"(m.z), "r"(m.w)
               : "memory");
}

// The inverse of load_matrices_transposed.
__device__ inline void store_matrices_transposed(SharedAddress row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m.x), "r"(m.y),
               "r"(m.z), "r"(m.w)
               : "memory");
}

// Names an operand within a swizzled tile. `slab_bytes` matters only to a transposed one wider than a slab.
__device__ inline std::uint64_t describe(SharedAddress start, int slab_bytes = 16) {
  constexpr std::uint64_t kEightRowsApart = std::uint64_t{1024 / 16} << 32U;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62U;
  return kSwizzle128 | kEightRowsApart | ((slab_bytes / 16) << 16U) | ((start & 0x3FFFFU) / 16);
}

// Names an operand that lies as [eight rows][16 bytes of each][row].
__device__ inline std::uint64_t describe_unswizzled(SharedAddress start, int eight_rows_bytes) {
  return (static_cast<std::uint64_t>(eight_rows_bytes / 16) << 32U) | ((128 / 16) << 16U) | ((start & 0x3FFFFU) / 16);
}

__device__ inline void begin_wgmmas() { cute::warpgroup_arrive(); }
__device__ inline void commit_wgmmas() { cute::warpgroup_commit_batch(); }
template <int kPending>
__device__ void await_wgmmas() {
  cute::warpgroup_wait<kPending>();
}

// Keeps the compiler from moving uses of an accumulator across the await_wgmmas before this.
template <int kCount>
__device__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    cute::warpgroup_fence_operand(values[i]);
  }
}

using WgmmaMajor = cute::SM90::GMMA::Major;
template <int kColumns>
using WgmmaShape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;

// Runs one of CuTe's instructions, which take every register as an argument, on the first of the accumulators.
template <typename Instruction, int kCount, typename... Operands>
__device__ void issue(Instruction /*instruction*/, float (&d)[kCount], bool accumulate, Operands... operands) {
  constexpr int kUsed = std::extent_v<typename Instruction::CRegisters>;
  static_assert(kUsed <= kCount);
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(operands..., d[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
  }(std::make_integer_sequence<int, kUsed>{});
}

// d[64 x kColumns] (+)= a[64 x 16] * transpose(b[kColumns x 16]). Each warp has 16 rows, laid out as by mma(), and
// d[4 * i] onwards are columns 8 * i onwards.
template <int kColumns, bool kTransposedA = false, int kCount>
__device__ void wgmma(float (&d)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  static_assert(kColumns % 8 == 0 && kColumns <= 256);
  constexpr WgmmaMajor kMajorA = kTransposedA ? WgmmaMajor::MN : WgmmaMajor::K;
  issue(cute::SM90::GMMA::ss_op_selector<cute::bfloat16_t, cute::bfloat16_t, float, WgmmaShape<kColumns>, kMajorA,
                                         WgmmaMajor::K>(),
        d, accumulate, a, b);
}

// d += a * transpose(b), with a in registers.
template <int kColumns, int kCount>
__device__ void wgmma(float (&d)[kCount], uint4 a, std::uint64_t b) {
  issue(cute::SM90::GMMA::rs_op_selector<cute::bfloat16_t, cute::bfloat16_t, float, WgmmaShape<kColumns>, WgmmaMajor::K,
                                         WgmmaMajor::K>(),
        d, true, a.x, a.y, a.z, a.w, b);
}

// d[64 x 128] (+)= a[64 x 32] * transpose(b[128 x 32]).
__device__ inline void wgmma_fp8(float (&d)[64], std::uint64_t a, std::uint64_t b, bool accumulate) {
  issue(cute::SM90::GMMA::MMA_64x128x32_F32E4M3E4M3_SS_TN<>(), d, accumulate, a, b);
}

// d += a * b, with a in registers and b stored as [16][columns].
template <int kCount>
__device__ void wgmma_from_registers(float (&d)[kCount], uint4 a, std::uint64_t b) {
  issue(cute::SM90::GMMA::rs_op_selector<cute::bfloat16_t, cute::bfloat16_t, float, WgmmaShape<2 * kCount>,
                                         WgmmaMajor::K, WgmmaMajor::MN>(),
        d, true, a.x, a.y, a.z, a.w, b);
}

}  // namespace moebius::cuda

#endif
