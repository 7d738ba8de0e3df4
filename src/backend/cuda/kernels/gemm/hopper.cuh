// The Hopper GEMM: one persistent block a multiprocessor. In its first warpgroup one thread hands out tiles, one has
// the copy engine fetch weights, and the last two warps bring tokens. Each other warpgroup multiplies two slabs of 64
// weight rows by those tokens, with an instruction only as wide as the tile has tokens.
//
// With tiles too large for one block, L2 would set the pace. A cluster's blocks then share each, and fetch half of its
// weights for both.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/gemm/schedule.cuh"
#include "backend/cuda/kernels/gemm/tensor_maps.h"

namespace moebius::cuda::hopper {

inline constexpr int kChunkBytes = 16 * kSlab * 2;  // outputs leave in pieces of 16 tokens of one slab
inline constexpr int kStagingBytes = 4 * kChunkBytes;

struct Problem {
  CUtensorMap maps[3];
  CUtensorMap tokens;  // of a linear
  Gemm gemm;
  int tile_tokens;
};

template <GemmKind kKind, typename W, int kConsumers, bool kAsCluster>
struct Shape {
  using Weights = W;
  static constexpr int kMaxTokens = Weights::kMaxTokens;
  static constexpr bool kClustered = kAsCluster;
  static constexpr int kBlocks = kClustered ? 2 : 1;  // on one tile
  static constexpr int kConsumerFeatures = kKind == GemmKind::kGateUp ? kSlab : 2 * kSlab;
  static constexpr int kFeatures = kConsumers * kConsumerFeatures;
  static constexpr int kWeightBytes = kConsumers * Weights::kConsumerBytes;
  static constexpr int kStageBytes = kWeightBytes + (kMaxTokens * kSlab * 2);
  static constexpr int kRingRoom =
      (227 * 1024) - (kConsumers * (kStagingBytes + (kMaxTokens * 4))) - kScheduleBytes - kSharedSlack;
  static constexpr int kStages = kRingRoom / (kStageBytes + 16);
  static_assert(kStages >= 4, "with three stages, a large product takes 8% longer");

  // After the ring: each consumer's pieces of output, then its table of one word a token, then the barriers.
  static constexpr int kStaging = kStages * kStageBytes;
  static constexpr int kTables = kStaging + (kConsumers * kStagingBytes);
  static constexpr int kBarriers = kTables + (kConsumers * kMaxTokens * 4);
  static constexpr int kSchedule = kBarriers + (kStages * 16);
  static constexpr int kSharedBytes = kSchedule + kScheduleBytes + kSharedSlack;
  static_assert(kSharedBytes <= 227 * 1024);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

inline constexpr int kGatherThreads = 64;
inline constexpr int kLineStep = kGatherThreads / 8;  // a gathering thread copies one vector of every so many tokens

template <GemmKind kKind, typename S>
__device__ Schedule<kKind, S::kFeatures, S::kClustered> schedule_of(const Problem& problem, SharedAddress base) {
  return {problem.gemm, problem.tile_tokens, base + S::kSchedule};
}

template <typename S>
__device__ void fetch_tokens(const Problem& problem, SharedAddress base, Ring<S::kStages> ring) {
  auto schedule = schedule_of<GemmKind::kLinear, S>(problem, base);
  int round = 0;
  schedule.template for_each<true>([&](const Work& work) {
    schedule.keep_in_step(round++);
    for (int k = work.steps.first * kSlab; k < work.steps.end() * kSlab; k += kSlab, ring.advance()) {
      ring.await_drained();
      const Barrier filled = ring.filled(ring.stage);
      filled.arrive_expecting(problem.tile_tokens * kSlab * 2);
      copy_box(base + (ring.stage * S::kStageBytes) + S::kWeightBytes, &problem.tokens, k, work.tile.first, 0, filled);
    }
  });
}

template <int kFirst, int kEnd, int kLines>
__device__ void copy_lines(SharedAddress target, const Bf16* const (&sources)[kLines], int offset, int lines) {
#pragma unroll
  for (int i = kFirst; i < kEnd; ++i) {
    copy_async(target + (i * kLineStep * 128), sources[i] + offset, i * kLineStep < lines);
  }
}

// Addresses are worked out once for every few steps, which then differ only by constants: a copy holds its address
// registers for some fifty cycles, so arithmetic between copies would set the pace.
template <GemmKind kKind, typename S>
__device__ void gather_tokens(const Problem& problem, SharedAddress base, Ring<S::kStages> ring) {
  constexpr int kStepsAtOnce = 4;
  constexpr int kLines = S::kMaxTokens / kLineStep;
  const Gemm& gemm = problem.gemm;
  const int vector = threadIdx.x % 8;
  const int first_line = threadIdx.x % kGatherThreads / 8;
  const SharedAddress first_target = base + S::kWeightBytes + tile_offset<S::kMaxTokens>(first_line, vector);

  schedule_of<kKind, S>(problem, base).for_each([&](const Work& work) {
    // The eight lanes that share these lines share the looking up.
    int looked_up[ceil_div(kLines, 8)];
#pragma unroll
    for (int i = 0; i < ceil_div(kLines, 8); ++i) {
      const int line = first_line + (((i * 8) + vector) * kLineStep);
      looked_up[i] = output_row<kKind>(gemm, work.tile, min(line, work.tile.count - 1));
    }
#pragma unroll
    for (int i = 0; i < ceil_div(kLines, 8); ++i) {
      looked_up[i] = input_row<kKind>(gemm, looked_up[i]);
    }
#pragma unroll 1
    for (int first = 0; first < gemm.depth; first += kStepsAtOnce * kSlab) {
      const int k = first + (vector * 8);
      const Bf16* sources[kLines];
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        sources[i] = row_of(gemm.inputs + k, __shfl_sync(kAllLanes, looked_up[i / 8], i % 8, 8), gemm.depth);
        asm volatile("" : "+l"(sources[i]));  // or the compiler moves that back between the copies
      }
#pragma unroll
      for (int offset = 0; offset < kStepsAtOnce * kSlab; offset += kSlab) {
        if (first + offset >= gemm.depth) {
          break;
        }
        const SharedAddress target = first_target + (ring.stage * S::kStageBytes);
        const int lines = k + offset < gemm.depth ? work.tile.count - first_line : 0;
        ring.await_drained();
        copy_lines<0, 4>(target, sources, offset, lines);
        if (work.tile.count > 4 * kLineStep) {
          copy_lines<4, kLines>(target, sources, offset, lines);
        }
        ring.filled(ring.stage).arrive_after_copies();
        ring.advance();
      }
    }
  });
  commit_copies();
  await_copies<0>();
}

template <GemmKind kKind, typename S>
class Consumer {
  using Weights = typename S::Weights;
  static constexpr int kMaxTokens = S::kMaxTokens;

 public:
  __device__ Consumer(const Gemm& gemm, SharedAddress base, Ring<S::kStages> ring, int index)
      : gemm_(gemm), base_(base), ring_(ring), index_(index) {}

  __device__ void run(const Work& work) {
    // A thread looks its tokens up now, and shares the answers when the sums are ready.
    int rows[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      rows[i] = output_row<kKind>(gemm_, work.tile, min(thread() + (i * kWarpgroup), work.tile.count - 1));
    }
    float weights[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      weights[i] = kKind == GemmKind::kGateUp ? gemm_.routing_weights[rows[i]] : 0.0F;
    }
    if constexpr (kKind == GemmKind::kGateUp) {
      GateAdjuster(gemm_, work.tile.expert).prefetch(upper_feature(work));
    }
    zero(sums_[0]);
    zero(sums_[1]);
    pin(sums_[0]);
    pin(sums_[1]);
    float factors[4];  // of each slab's upper and lower row
    if constexpr (Weights::kHasLastFactors) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const StackedRow at = slab_start<kKind>(gemm_, work, (index_ * 2) + (i / 2));
        factors[i] = Weights::last_factor_of(gemm_.weights[at.matrix], work.tile.expert,
                                             at.row + (thread() / 32 * 16) + (i % 2 * 8) + (lane_index() / 4));
      }
    }
    multiply<16>(work);
    if constexpr (Weights::kHasLastFactors) {
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) {
        sums_[i / kSums][i % kSums] *= factors[(i / kSums * 2) + (i % 4 / 2)];
      }
    }

    const int feature = work.first_feature + (index_ * S::kConsumerFeatures);
    if constexpr (kKind == GemmKind::kGateUp) {
      if (!gemm_.gating.is_plain()) {
        adjust_gates(work);
      }
      share(weights);
      sync_warpgroup(index_);
      activate(work.tile.count);
    } else if (kKind == GemmKind::kLinear && gemm_.float_outputs != nullptr) {
      write_floats(sums_[0], work, feature);
      write_floats(sums_[1], work, feature + kSlab);
      return;
    }
    share(rows);
    write(work, feature);
  }

 private:
  static constexpr int kLookups = ceil_div(kMaxTokens, kWarpgroup);
  static constexpr int kSums = kMaxTokens / 2;

  __device__ static int thread() { return threadIdx.x % kWarpgroup; }
  template <typename T>
  __device__ T* table() const {
    return shared_pointer<T>(base_ + S::kTables + (index_ * kMaxTokens * 4));
  }

  // Waits until the table and the staging are free, and fills the table.
  template <typename T>
  __device__ void share(const T (&values)[kLookups]) const {
    sync_warpgroup(index_);
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      if (const int token = thread() + (i * kWarpgroup); token < kMaxTokens) {
        table<T>()[token] = values[i];
      }
    }
  }

  template <int kTokens>
  __device__ void multiply(const Work& work) {
    if constexpr (kTokens < kMaxTokens) {
      if (work.tile.count > kTokens) {
        return multiply<Weights::next_width(kTokens)>(work);
      }
    }
    int previous = 0;
    for (int step = 0; step < work.steps.count; ++step, ring_.advance()) {
      const SharedAddress stage = base_ + (ring_.stage * S::kStageBytes);
      const std::uint64_t tokens = describe(stage + S::kWeightBytes);
      ring_.await_filled();
      if constexpr (kKind != GemmKind::kLinear) {
        fence_async_proxy();
      }
      Weights::template multiply<kKind, kTokens>(sums_, stage, index_, tokens, step > 0, [&] {
        if (step > 0) {
          drain(previous);
        }
      });
      previous = ring_.stage;
    }
    await_wgmmas<0>();
    pin(sums_[0]);
    pin(sums_[1]);
    drain(previous);
  }

  // Both blocks of a cluster write to a stage, so both must hear that it is free.
  __device__ void drain(int stage) const {
    if constexpr (!S::kClustered) {
      ring_.drain(stage);
    } else if (lane_index() < 2) {
      arrive_in_cluster_block(lane_index(), ring_.drained(stage));
    }
  }

  // Of a thread's two in gate-up. The lower one is eight further.
  __device__ int upper_feature(const Work& work) const {
    return work.first_feature + (index_ * kSlab) + (thread() / 32 * 16) + (lane_index() / 4);
  }

  __device__ void adjust_gates(const Work& work) {
    const GateAdjuster adjuster(gemm_, work.tile.expert);
    const std::uint32_t biases[2] = {adjuster.biases(upper_feature(work)), adjuster.biases(upper_feature(work) + 8)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      adjuster.adjust(sums_[0][i], sums_[1][i], biases[i % 4 / 2]);
    }
  }

  __device__ void activate(int tokens) {
#pragma unroll
    for (int block = 0; block < kMaxTokens / 8; ++block) {
      if (block * 8 < tokens) {
        const float2 weights = table<float2>()[(block * 4) + (lane_index() % 4)];
#pragma unroll
        for (int i = block * 4; i < (block * 4) + 4; ++i) {
          sums_[0][i] = swiglu(sums_[0][i], sums_[1][i]) * (i % 2 == 0 ? weights.x : weights.y);
        }
      }
    }
  }

  // The sums are [feature][token] and outputs [token][feature], so they turn through shared memory: two pieces at a
  // time, while the stores of the last two drain.
  __device__ void write(const Work& work, int first_feature) {
    constexpr int kSlabs = S::kConsumerFeatures / kSlab;
    const int lane = lane_index();
    const SharedAddress staging = base_ + S::kStaging + (index_ * kStagingBytes);
    const SharedAddress in =
        staging + tile_offset<16>((lane / 16 * 8) + (lane % 8), (thread() / 32 * 2) + (lane / 8 % 2));
    const SharedAddress out = staging + tile_offset<16>(thread() / 8, thread() % 8);
    const int feature = first_feature + (thread() % 8 * 8);
    Bf16* const column = row_of(gemm_.outputs, work.split, gemm_.output_stride) + feature;
    const int stride = gemm_.splits * gemm_.output_stride;
#pragma unroll
    for (int pair = 0; pair < kMaxTokens / 16 * kSlabs; pair += 2) {
      if (pair / kSlabs * 16 >= work.tile.count) {
        break;
      }
#pragma unroll
      for (int piece = pair; piece < pair + 2; ++piece) {
        const float* s = sums_[piece % kSlabs] + (piece / kSlabs * 8);
        store_matrices_transposed(in + (piece % 4 * kChunkBytes), {pack_pair(s[0], s[1]), pack_pair(s[2], s[3]),
                                                                   pack_pair(s[4], s[5]), pack_pair(s[6], s[7])});
      }
      sync_warpgroup(index_);
#pragma unroll
      for (int piece = pair; piece < pair + 2; ++piece) {
        const int token = (piece / kSlabs * 16) + (thread() / 8);
        const uint4 value = *shared_pointer<uint4>(out + (piece % 4 * kChunkBytes));
        Bf16* target = row_of(column, table<int>()[token], stride) + (piece % kSlabs * kSlab);
        if (token < work.tile.count && feature + (piece % kSlabs * kSlab) < gemm_.features) {
          store_vector(target, 0, value);
        }
      }
    }
  }

  // Eight lanes hold consecutive features of a token, which is a whole sector of floats.
  __device__ void write_floats(const float (&sums)[kSums], const Work& work, int first_feature) {
    const int first_token = lane_index() % 4 * 2;
    const int feature = first_feature + (thread() / 32 * 16) + (lane_index() / 4);
    float* const corner = row_of(gemm_.float_outputs, work.tile.first + first_token, gemm_.output_stride) + feature;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int token = (i / 4 * 8) + (i % 2);
      if (i % 8 == 0 && token >= work.tile.count) {
        break;
      }
      if (token < work.tile.count - first_token && feature + (i / 2 % 2 * 8) < gemm_.features) {
        row_of(corner, token, gemm_.output_stride)[i / 2 % 2 * 8] = sums[i] * gemm_.scale;
      }
    }
  }

  const Gemm& gemm_;
  SharedAddress base_;
  Ring<S::kStages> ring_;
  int index_;
  float sums_[2][kSums];
};

#endif

template <GemmKind kKind, typename Weights, int kConsumers, bool kClustered>
__global__ __launch_bounds__(128 * (kConsumers + 1), 1) void gemm_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using S = Shape<kKind, Weights, kConsumers, kClustered>;
  const SharedAddress base = shared_base();
  const Ring<S::kStages> ring{base + S::kBarriers};
  if (threadIdx.x == 0) {
    ring.init(Weights::kFillers + (kKind == GemmKind::kLinear ? 1 : kGatherThreads), S::kBlocks * kConsumers * 4);
    Schedule<kKind, S::kFeatures, kClustered>::init(base + S::kSchedule,
                                                    (kConsumers * 4) + (kKind == GemmKind::kLinear ? 2 : 3));
    fence_async_proxy();
  }
  kClustered ? sync_cluster() : __syncthreads();

  keep_count<kKind>(problem.gemm);

  // Only gate-up must wait to learn which weights it needs: the groups are complete when it releases down.
  if (kKind == GemmKind::kGateUp || warp_index() > 0) {
    await_tokens<kKind>(problem.gemm);
  }
  const int group = warpgroup_index();
  if (group == 0) {
    if constexpr (kConsumers == 2) {
      shrink_registers<(3 * 168) - (2 * Weights::kRegisters)>();
    }
    if (warp_index() == 0) {
      Weights::template fetch<kKind, S>(problem, base, ring);
    } else if (warp_index() == 1) {
      if (elect_one()) {
        schedule_of<kKind, S>(problem, base).lead();
      }
    } else if constexpr (kKind == GemmKind::kLinear) {
      if (warp_index() == 2 && elect_one()) {
        fetch_tokens<S>(problem, base, ring);
      }
    } else {
      gather_tokens<kKind, S>(problem, base, ring);
    }
  } else {
    if constexpr (kConsumers == 2) {
      grow_registers<Weights::kRegisters>();
    }
    Consumer<kKind, S> consumer(problem.gemm, base, ring, group - 1);
    schedule_of<kKind, S>(problem, base).for_each([&](const Work& work) { consumer.run(work); });
  }
  if constexpr (kClustered) {
    sync_cluster();
  }
  keep_order<kKind>(problem.gemm);
#else
  __trap();
#endif
}

template <GemmKind kKind, typename Weights, int kConsumers, bool kClustered>
void run(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  using S = Shape<kKind, Weights, kConsumers, kClustered>;
  Problem problem{{}, {}, gemm, tile_tokens};
  for (int i = 0; i < 3 && gemm.weights[i].rows > 0; ++i) {
    problem.maps[i] = Weights::map(gemm.weights[i], gemm.experts);
  }
  if constexpr (kKind == GemmKind::kLinear) {
    problem.tokens = map_bf16({gemm.inputs, gemm.rows, gemm.depth, gemm.depth}, 1, tile_tokens);
  }
  const int token_tiles = kKind == GemmKind::kLinear ? ceil_div(gemm.rows, tile_tokens) : max_tiles;
  const int tiles = token_tiles * ceil_div(gemm.features, S::kFeatures) * gemm.splits;
  launch<gemm_kernel<kKind, Weights, kConsumers, kClustered>>(
      queue,
      {.grid = std::min(tiles, queue.multiprocessors() / S::kBlocks) * S::kBlocks,
       .threads = 128 * (kConsumers + 1),
       .shared_bytes = S::kSharedBytes,
       .clustered = kClustered},
      problem);
}

}  // namespace moebius::cuda::hopper
