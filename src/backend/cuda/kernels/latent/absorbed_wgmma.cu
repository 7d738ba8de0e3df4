// Hopper's absorbed attention, for up to 64 lines a block.
//
// One warpgroup keeps the queries in its registers, which leaves shared memory to four stages of tokens. It
// scores a stage and writes the weights over the stage's turned keys. The other two each keep half of the outputs'
// channels. They weigh the latents while it scores the next stage, and then refill the one that they are done with.
#include <algorithm>

#include "backend/cuda/kernels/gemm/row_maps.h"
#include "backend/cuda/kernels/latent/stage_fetcher.cuh"
#include "backend/cuda/kernels/latent/stage_scorer.cuh"

namespace moebius::cuda::latent {
namespace wide {
namespace {

constexpr int kThreads = 3 * 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kChannels = kLatentSize / 2;

__device__ void weigh(Stage at, float (&outputs)[kChannels / 2], bool continues) {
  const SharedAddress stage = Stage{static_cast<unsigned>(uniform(at.turn))}.tokens();
  const int group = uniform(fresh_thread() / kWarpgroup);
  const std::uint64_t weights = describe_unswizzled(stage + kStageRopeKeys, kEightWeightLines);
  const std::uint64_t latents = describe_latents(stage + (group * kOctetBytes / 2));
  at.scored().wait(at.lap());
  if (const float2 factors = at.factors();
      __any_sync(kAllLanes, continues && (factors.x != 1.0F || factors.y != 1.0F))) {
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) {
      outputs[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
    }
  }
  pin(outputs);
  begin_wgmmas();
#pragma unroll
  for (int k = 0; k < kStageTokens / 16; ++k) {
    issue(cute::SM90::GMMA::MMA_64x256x16_F32BF16BF16_SS<WgmmaMajor::K, WgmmaMajor::MN>(), outputs, continues || k > 0,
          weights + (k * 256 / 16), latents + (k * 2 * kOctetBytes / 16));
  }
  commit_wgmmas();
  await_wgmmas<0>();
  pin(outputs);
}

__device__ void write(const Ending& ending, float (&outputs)[kChannels / 2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (const int line = upper_line() + (8 * half); line < ending.lines) {
      Bf16* target = ending.outputs + (line * kLatentSize) + (fresh_thread() / kWarpgroup * kChannels);
#pragma unroll
      for (int i = 0; i < kChannels / 32; ++i) {
        __stcg(reinterpret_cast<uint4*>(target) + (i * 4) + (fresh_lane() % 4), pack_sums(outputs + (i * 16), half));
      }
    }
  }
}

// In FP8 a stage is widened a turn after it was fetched.
template <KvFormat kFormat>
__device__ void weigh_all(const Problem& problem, const TokenSource& source, Walk<kStageOverhead> walk) {
  StageFetcher<kFormat> fetcher(problem, source, walk);
  unsigned fetched = 0;  // turns
  int raw_scale = 0;
  const auto fill = [&](Stage stage) {
    const bool follows_raw = stage.turn == fetched && fetched > 0;
    int scale = 0;
    if (fetcher.has_more()) {
      scale = fetcher.fetch(stage);
      ++fetched;
    }
    if constexpr (kFormat == KvFormat::kFp8) {
      commit_copies();
      if (const Stage raw{stage.turn - 1}; follows_raw) {
        await_copies<1>();
        fetcher.widen(raw, raw_scale);
      }
      raw_scale = scale;
    }
  };
#pragma unroll 1
  for (unsigned turn = 0; turn < kStages; ++turn) {
    fill({turn});
  }

  float outputs[kChannels / 2];
  zero(outputs);
  bool continues = false;
#pragma unroll 1
  for (Stage stage{0}; stage.turn < fetched; ++stage.turn) {
    weigh(stage, outputs, continues);
    const Ending ending = stage.ending();
    __syncwarp();
    arrive_if(fresh_lane() == 0, stage.drained());
    continues = ending.turn != stage.turn;
    if (!continues) {
      write(ending, outputs);
    }
    stage.drained().wait(stage.lap());
    fill({stage.turn + kStages});
  }
}

#endif

// As absorbed_kernel, this may read the cache and the chosen tokens, and write the splits, without waiting.
template <KvFormat kFormat>
__global__ __launch_bounds__(kThreads, 1) void absorbed_wgmma_kernel(const __grid_constant__ Problem problem,
                                                                     const __grid_constant__ TokenSource source) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  release_next_kernel();
  if (const Stage stage{threadIdx.x}; stage.turn < kStages) {
    stage.filled().init(kOctets);
    stage.scored().init(4);
    stage.drained().init(8);
    stage.ending().turn = ~0U;
    fence_async_proxy();
  }
  if (kFormat == KvFormat::kBf16 && threadIdx.x == kWarpgroup) {
    asm volatile("prefetch.tensormap [%0];\nprefetch.tensormap [%1];" ::"l"(&source.latents), "l"(&source.rope_keys));
  }
  Walk<kStageOverhead> walk = divide_work<kStageTokens, kStageOverhead>(problem).walk();
  if (warpgroup_index() < 2) {
    shrink_registers<160>();
    weigh_all<kFormat>(problem, source, walk);
  } else {
    grow_registers<184>();
    Stage stage{0};
    for (Piece piece; (piece = walk.next(StepCounter<kStageTokens>{problem})).steps.count > 0;) {
      score_piece<kFormat>(problem, piece, stage);
    }
    if (blockIdx.y == 0) {
      await_inputs();
    }
  }
#else
  __trap();
#endif
}

}  // namespace
}  // namespace wide

int attend_with_wgmma(Queue& queue, Problem problem) {
  const KvLayer& kv = problem.layer.kv;
  const int groups = ceil_div(problem.unit_lines(), wide::kLines);
  const int stretches = std::max(queue.multiprocessors() / groups, 1);
  const wide::TokenSource source{.latents = map_eight_rows(kv.pages, kLatentSize),
                                 .rope_keys = map_eight_rows(kv.pages, kLatentRopeSize)};
  const Launch shape{
      .grid = dim3(groups, stretches), .threads = wide::kThreads, .shared_bytes = wide::kSharedBytes + kSharedSlack};
  if (kv.format == KvFormat::kFp8) {
    launch<wide::absorbed_wgmma_kernel<KvFormat::kFp8>>(queue, shape, problem, source);
  } else {
    launch<wide::absorbed_wgmma_kernel<KvFormat::kBf16>>(queue, shape, problem, source);
  }
  return stretches;
}

}  // namespace moebius::cuda::latent
