// The Hopper GEMM of FP8 weights and FP8 activations. Its blocks divide the work as those of hopper.cuh do.
//
// The tensor cores keep too few bits for a long FP8 sum, and scales change from run to run. So each run's products are
// scaled and added up in FP32, by one consumer while the other has the tensor cores. Here tokens are the tensor cores'
// rows, because a thread then needs the scales of only two.
#include <algorithm>

#include "backend/cuda/kernels/gemm/fp8_outputs.cuh"
#include "backend/cuda/kernels/gemm/tensor_maps.h"

namespace moebius::cuda::fp8 {
namespace {

constexpr int kStepDepth = kLongestRun;
constexpr int kStepRuns = kStepDepth / kBand;  // at most
constexpr int kSlabs = 2 * kConsumers;
constexpr int kSlabBytes = kSlab * kStepDepth;
constexpr int kWeightBytes = kSlabs * kSlabBytes;
constexpr int kStageBytes = kWeightBytes + (kFp8Tokens * kStepDepth);
constexpr int kBands = kSlabs * kSlab / kBand;

struct StageScales {
  float tokens[kFp8Tokens][kStepRuns];
  float bands[kStepRuns][kBands];
};

// A block's shared memory starts with the ring.
template <GemmKind kKind>
struct Room {
  static constexpr int kStages = kKind == GemmKind::kGateUp ? 4 : 3;
  static constexpr int kScales = kStages * kStageBytes;
  static constexpr int kOutputs = kScales + (kStages * sizeof(StageScales));
  static constexpr int kBarriers = kOutputs + kOutputBytes<kKind>;
  static constexpr int kSchedule = kBarriers + (kStages * 16);
  static constexpr int kSharedBytes = kSchedule + kScheduleBytes + kSharedSlack;
  static_assert(kSharedBytes <= 227 * 1024);
};

template <GemmKind kKind>
constexpr int kFeatures = kSlabs * kSlab / (kKind == GemmKind::kGateUp ? 2 : 1);

struct Problem {
  CUtensorMap maps[3];
  Gemm gemm;
  int tile_tokens;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kGatherThreads = 64;
constexpr int kLineStep = kGatherThreads / 8;  // a gathering thread copies one vector of every so many tokens
constexpr int kLines = kFp8Tokens / kLineStep;

template <GemmKind kKind>
using Stages = Ring<Room<kKind>::kStages>;
template <GemmKind kKind>
using Tiles = Schedule<kKind, kFeatures<kKind>, false, kStepDepth>;

template <GemmKind kKind>
__device__ Tiles<kKind> schedule_of(const Problem& problem, SharedAddress base) {
  return {problem.gemm, problem.tile_tokens, base + Room<kKind>::kSchedule};
}

template <GemmKind kKind>
__device__ SharedAddress scales_of_stage(SharedAddress base, int stage) {
  return base + Room<kKind>::kScales + (stage * sizeof(StageScales));
}

template <GemmKind kKind>
__device__ void fetch_weights(const Problem& problem, SharedAddress base, Stages<kKind> ring) {
  schedule_of<kKind>(problem, base).template for_each<true>([&](const Work& work) {
    StackedRow at[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      at[slab] = slab_start<kKind>(problem.gemm, work, slab);
    }
    for (int step = work.steps.first; step < work.steps.end(); ++step, ring.advance()) {
      ring.await_drained();
      const Barrier filled = ring.filled(ring.stage);
      filled.arrive_expecting(kWeightBytes);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy_codes(base + (ring.stage * kStageBytes) + (slab * kSlabBytes), &problem.maps[at[slab].matrix],
                   step * kStepDepth / kPieceBytes, at[slab].row / kBand, work.tile.expert, filled);
      }
    }
  });
}

// Brings the tokens, and all scales. As in hopper.cuh, a few steps' addresses differ only by constants.
template <GemmKind kKind>
class Gatherer {
 public:
  __device__ Gatherer(const Gemm& gemm, SharedAddress base, Stages<kKind> ring)
      : gemm_(gemm),
        base_(base),
        ring_(ring),
        run_(gemm.weights[0].packed.scales.run),
        runs_(kStepDepth / run_),
        row_bytes_(fp8_row_bytes(gemm.depth, run_)) {}

  __device__ void run(const Work& work) {
    constexpr int kStepsAtOnce = 4;
    const auto* inputs = reinterpret_cast<const std::byte*>(gemm_.inputs);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      rows_[i] = input_row<kKind>(gemm_, output_row<kKind>(gemm_, work.tile, min(own_token(i), work.tile.count - 1)));
    }
    const StackedRow at = slab_start<kKind>(gemm_, work, thread() % kBands / 2);
    const Matrix& matrix = gemm_.weights[at.matrix];
    band_ = scales_of(matrix.packed, min(at.row + (thread() % 2 * kBand), matrix.rows - 1) / kBand, work.tile.expert);

#pragma unroll 1
    for (int first = work.steps.first; first < work.steps.end(); first += kStepsAtOnce) {
      const int k = (first * kStepDepth) + (thread() % 8 * 16);
      const std::byte* sources[kLines];
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        sources[i] = row_of(inputs + k, __shfl_sync(kAllLanes, rows_[i / 8], i % 8, 8), row_bytes_);
        asm volatile("" : "+l"(sources[i]));  // or the compiler moves that back between the copies
      }
#pragma unroll
      for (int step = 0; step < kStepsAtOnce; ++step) {
        if (first + step >= work.steps.end()) {
          break;
        }
        const SharedAddress target =
            base_ + (ring_.stage * kStageBytes) + kWeightBytes + tile_offset<kFp8Tokens>(thread() / 8, thread() % 8);
        const int lines = k + (step * kStepDepth) < gemm_.depth ? work.tile.count - (thread() / 8) : 0;
        ring_.await_drained();
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          if ((i == 4 || i == 8) && work.tile.count <= i * kLineStep) {
            break;
          }
          copy_async(target + (i * kLineStep * 128), sources[i] + (step * kStepDepth), i * kLineStep < lines);
        }
        copy_scales(first + step, work.tile.count);
        ring_.filled(ring_.stage).arrive_after_copies();
        ring_.advance();
      }
    }
  }

 private:
  static constexpr int kOwnTokens = kFp8Tokens / kGatherThreads;

  __device__ static int thread() { return threadIdx.x % kGatherThreads; }
  // The eight lanes that share some lines share the looking up.
  __device__ static int own_token(int i) { return (thread() / 8) + (((i * 8) + (thread() % 8)) * kLineStep); }

  __device__ void copy_scales(int step, int tokens) const {
    const SharedAddress scales = scales_of_stage<kKind>(base_, ring_.stage);
    const std::byte* first = reinterpret_cast<const std::byte*>(gemm_.inputs) + gemm_.depth + (step * runs_ * 4);
#pragma unroll 1
    for (int run = 0; run < runs_; ++run) {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        if (own_token(i) < tokens) {
          copy_word_async(scales + (((own_token(i) * kStepRuns) + run) * 4),
                          row_of(first, rows_[i], row_bytes_) + (run * 4));
        }
      }
    }
    if (const int run = (step * runs_) + (thread() / kBands); thread() / kBands < runs_) {
      copy_word_async(scales + offsetof(StageScales, bands) + (thread() * 4),
                      row_of(band_, run, gemm_.weights[0].packed.scales.run_stride), run * run_ < gemm_.depth);
    }
  }

  const Gemm& gemm_;
  SharedAddress base_;
  Stages<kKind> ring_;
  int run_;
  int runs_;  // in a step
  int row_bytes_;
  int rows_[kOwnTokens];
  const std::byte* band_;
};

template <GemmKind kKind>
__device__ void produce(const Problem& problem, SharedAddress base, Stages<kKind> ring) {
  auto schedule = schedule_of<kKind>(problem, base);
  if (warp_index() == 0) {
    if (elect_one()) {
      fetch_weights<kKind>(problem, base, ring);
    }
  } else if (warp_index() == 1) {
    if (elect_one()) {
      schedule.lead();
    }
  } else {
    Gatherer<kKind> gatherer(problem.gemm, base, ring);
    int round = 0;
    schedule.for_each([&](const Work& work) {
      if (kKind == GemmKind::kLinear && threadIdx.x == kWarpgroup - 1) {
        schedule.keep_in_step(round++);
      }
      __syncwarp();
      gatherer.run(work);
    });
    commit_copies();
    await_copies<0>();
  }
}

// Multiplies two slabs of weights by one or two slabs of tokens.
template <GemmKind kKind>
class Consumer {
 public:
  __device__ Consumer(const Gemm& gemm, SharedAddress base, Stages<kKind> ring, int index)
      : gemm_(gemm), base_(base), ring_(ring), index_(index), outputs_(gemm, base + Room<kKind>::kOutputs, index) {
    if (index == 1) {
      pass_turn();
    }
  }

  __device__ void finish() const { outputs_.finish(); }

  __device__ void run(const Work& work) {
    const Destination destination = outputs_.look_up(work);
    zero(sums_[0]);
    zero(sums_[1]);
    const int run = gemm_.weights[0].packed.scales.run;
    if (work.first_feature + (index_ * kFeatures<kKind> / kConsumers) >= gemm_.features) {
      stand_by(work, run);
    } else if (run == kLongestRun) {
      multiply<kLongestRun>(work);
    } else if (run == 2 * kBand) {
      multiply<2 * kBand>(work);
    } else {
      multiply<kBand>(work);
    }
    outputs_.write(sums_, work, destination);
  }

 private:
  // The consumers take turns, or they might finish their products together and both leave the tensor cores idle.
  __device__ void await_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(kFirstFreeBarrier + index_) : "memory"); }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(kFirstFreeBarrier + 1 - index_) : "memory");
  }

  __device__ int columns_of(const Work& work) const {
    return min(work.steps.end() * kStepDepth, gemm_.depth) - (work.steps.first * kStepDepth);
  }

  __device__ void drain() const {
    if (elect_one()) {
      ring_.drained(ring_.stage).arrive();
    }
  }

  // For a consumer whose weights would lie past the matrix's end.
  __device__ void stand_by(const Work& work, int run) {
    for (int columns = columns_of(work); columns > 0; columns -= kStepDepth, ring_.advance()) {
      ring_.await_filled();
      drain();
      for (int turn = 0; turn < ceil_div(min(columns, kStepDepth), run) * ceil_div(work.tile.count, kSlab); ++turn) {
        await_turn();
        pass_turn();
      }
    }
  }

  // Whatever a consumer does between two of its products delays the second, so this loop leaves it few choices to make.
  template <int kRun, int kTokenSlabs = 1>
  __device__ void multiply(const Work& work) {
    if constexpr (kTokenSlabs == 1) {
      if (work.tile.count > kSlab) {
        return multiply<kRun, 2>(work);
      }
    }
    constexpr int kTurnsInStep = kStepDepth / kRun * kTokenSlabs;
    const std::uint64_t first_weights = describe_unswizzled(base_ + (index_ * 2 * kSlabBytes), 8 * kStepDepth);
    const std::uint64_t first_tokens = describe(base_ + kWeightBytes);
#pragma unroll 1
    for (int columns = columns_of(work); columns > 0; columns -= kStepDepth, ring_.advance()) {
      const StageScales& scales = *shared_pointer<StageScales>(scales_of_stage<kKind>(base_, ring_.stage));
      const std::uint64_t weights = first_weights + (ring_.stage * (kStageBytes / 16));
      const std::uint64_t tokens = first_tokens + (ring_.stage * (kStageBytes / 16));
      ring_.await_filled();
      fence_async_proxy();
#pragma unroll
      for (int turn = 0; turn < kTurnsInStep; ++turn) {
        const int run = turn / kTokenSlabs;
        const int slab = turn % kTokenSlabs;
        if (run > 0 && run * kRun >= columns) {
          break;
        }
        const float4 bands = reinterpret_cast<const float4*>(scales.bands[run])[index_];
        const float upper = scales.tokens[(slab * kSlab) + first_token_][run];
        const float lower = scales.tokens[(slab * kSlab) + first_token_ + 8][run];
        await_turn();
        begin_wgmmas();
#pragma unroll
        for (int k = run * kRun; k < (run + 1) * kRun; k += 32) {
          wgmma_fp8(products_, tokens + (((slab * kSlabBytes) + k) / 16), weights + (k * 8 / 16), k > run * kRun);
        }
        commit_wgmmas();
        pass_turn();
        await_wgmmas<0>();
        pin(products_);
        if (kRun == kStepDepth && turn + 1 == kTurnsInStep) {
          drain();
        }
        add_products(sums_[slab], {bands.x, bands.y, bands.z, bands.w}, upper, lower);
      }
      if constexpr (kRun < kStepDepth) {
        drain();
      }
    }
  }

  __device__ void add_products(float (&sums)[kSums], const float (&bands)[4], float upper, float lower) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] += products_[i] * (bands[i / 16] * (i % 4 < 2 ? upper : lower));
    }
  }

  const Gemm& gemm_;
  SharedAddress base_;
  Stages<kKind> ring_;
  int index_;
  Outputs<kKind> outputs_;
  int first_token_ = (warp_index() % 4 * 16) + (lane_index() / 4);
  float sums_[2][kSums];
  float products_[kSums];
};

#endif

template <GemmKind kKind>
__global__ __launch_bounds__(128 * (kConsumers + 1), 1) void gemm_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const SharedAddress base = uniform(shared_base());  // or the compiler works it out again at every step
  const Stages<kKind> ring{base + Room<kKind>::kBarriers};
  if (threadIdx.x == 0) {
    ring.init(1 + kGatherThreads, kConsumers * 4);
    Tiles<kKind>::init(base + Room<kKind>::kSchedule, (kConsumers * 4) + 3);
    fence_async_proxy();
  }
  __syncthreads();
  keep_count<kKind>(problem.gemm);

  // Only gate-up must wait to learn which weights it needs: the groups are complete when it releases down.
  if (kKind == GemmKind::kGateUp || warp_index() > 0) {
    await_inputs();
    release_next_kernel();
  }
  if (const int group = warpgroup_index(); group == 0) {
    shrink_registers<72>();
    produce<kKind>(problem, base, ring);
  } else {
    grow_registers<216>();
    Consumer<kKind> consumer(problem.gemm, base, ring, group - 1);
    schedule_of<kKind>(problem, base).for_each([&](const Work& work) { consumer.run(work); });
    consumer.finish();
  }
#else
  __trap();
#endif
}

template <GemmKind kKind>
void run(Queue& queue, const Problem& problem, int token_tiles) {
  const int tiles = token_tiles * ceil_div(problem.gemm.features, kFeatures<kKind>) * problem.gemm.splits;
  launch<gemm_kernel<kKind>>(
      queue, {std::min(tiles, queue.multiprocessors()), 128 * (kConsumers + 1), Room<kKind>::kSharedBytes}, problem);
}

}  // namespace
}  // namespace moebius::cuda::fp8

namespace moebius::cuda {

void gemm_fp8(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  fp8::Problem problem{{}, gemm, tile_tokens};
  for (int i = 0; i < 3 && gemm.weights[i].rows > 0; ++i) {
    problem.maps[i] = map_codes(gemm.weights[i], gemm.experts, fp8::kStepDepth / kPieceBytes);
  }
  const int token_tiles = gemm.kind == GemmKind::kLinear ? ceil_div(gemm.rows, tile_tokens) : max_tiles;
  with_kind(gemm.kind, [&](auto kind) { fp8::run<kind.value>(queue, problem, token_tiles); });
}

}  // namespace moebius::cuda
