// Our Hopper clusters have two blocks. They run at the same time and reach each other's shared memory, so one
// read of L2 can serve both.
#pragma once

#include "backend/cuda/kernels/wgmma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace moebius::cuda {

__device__ inline int cluster_rank() { return blockIdx.x % 2; }

// The same place in the shared memory of `cluster_block`, which may be this one.
__device__ inline SharedAddress in_cluster_block(int cluster_block, SharedAddress address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cluster_block));
  return address;
}

// For all threads of both blocks: before they use each other's barriers, and again before they exit.
__device__ inline void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ inline void arrive_in_cluster_block(int cluster_block, Barrier barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cluster_block(cluster_block, barrier.address))
               : "memory");
}

// Writes `value` into a block of the cluster, which counts as one arrival at its barrier `done`.
__device__ inline void send_to_cluster_block(int cluster_block, SharedAddress target, int value, Barrier done) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          in_cluster_block(cluster_block, target)),
      "r"(value), "r"(in_cluster_block(cluster_block, done.address))
      : "memory");
}

// As copy_box, into both blocks. The bytes count at the barrier of each.
__device__ inline void multicast_box(SharedAddress target, const CUtensorMap* map, int x, int y, int z, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(done.address), "h"(std::uint16_t{3})
      : "memory");
}

}  // namespace moebius::cuda

#endif
