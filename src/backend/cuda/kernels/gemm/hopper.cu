// The Hopper GEMM's BF16 weights, which the tensor cores read where the copy engine has put them.
#include "backend/cuda/kernels/exact/gemm.h"
#include "backend/cuda/kernels/gemm/hopper.cuh"

namespace moebius::cuda {
namespace {

using hopper::Problem;

template <bool kTransposed>
struct Bf16Weights {
  static constexpr int kSlabBytes = kSlab * kSlab * 2;
  static constexpr int kConsumerBytes = 2 * kSlabBytes;
  static constexpr int kMaxTokens = kWgmmaTokens;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr int kFillers = 1;
  static constexpr int kRegisters = 216;  // of a consumer, if there are two
  static constexpr bool kHasLastFactors = false;

  static constexpr int next_width(int tokens) { return tokens + 16; }

  template <GemmKind kKind, typename S>
  __device__ static void fetch(const Problem& problem, SharedAddress base, Ring<S::kStages> ring) {
    if (!elect_one()) {
      return;
    }
    constexpr int kSlabs = S::kWeightBytes / kSlabBytes;
    hopper::schedule_of<kKind, S>(problem, base).template for_each<true>([&](const Work& work) {
      StackedRow at[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        at[slab] = slab_start<kKind>(problem.gemm, work, slab);
      }
      for (int k = work.steps.first * kSlab; k < work.steps.end() * kSlab; k += kSlab, ring.advance()) {
        ring.await_drained();
        const Barrier filled = ring.filled(ring.stage);
        filled.arrive_expecting(S::kWeightBytes);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          constexpr auto kCopy = S::kClustered ? multicast_box : copy_box;
          if (!S::kClustered || slab % 2 == cluster_rank()) {
            kCopy(base + (ring.stage * S::kStageBytes) + (slab * kSlabBytes), &problem.maps[at[slab].matrix],
                  kTransposed ? at[slab].row : k, kTransposed ? k : at[slab].row, work.tile.expert, filled);
          }
        }
      }
    });
  }

  template <GemmKind kKind, int kTokens, int kSums, typename Done>
  __device__ static void multiply(float (&sums)[2][kSums], SharedAddress stage, int consumer, std::uint64_t tokens,
                                  bool accumulate, Done earlier_done) {
    const std::uint64_t weights = describe(stage + (consumer * kConsumerBytes));
    begin_wgmmas();
#pragma unroll
    for (int k = 0; k < kSlab; k += 16) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const int offset = (slab * kSlabBytes) + (kTransposed ? k * 128 : k * 2);
        wgmma<kTokens, kTransposed>(sums[slab], weights + (offset / 16), tokens + (k * 2 / 16), accumulate || k > 0);
      }
    }
    commit_wgmmas();
    await_wgmmas<1>();
    earlier_done();
  }
#endif

  static CUtensorMap map(const Matrix& matrix, int experts) { return map_bf16(matrix, experts, kSlab); }
};

template <GemmKind kKind, bool kClustered = false>
void run(Queue& queue, const Gemm& gemm, int consumers, int tile_tokens, int max_tiles) {
  if constexpr (kKind != GemmKind::kLinear && !kClustered) {
    if (tile_tokens > kWgmmaTokens) {
      return run<kKind, true>(queue, gemm, consumers, tile_tokens, max_tiles);
    }
  }
  using Weights = Bf16Weights<kKind == GemmKind::kDown>;
  return consumers == 2 ? hopper::run<kKind, Weights, 2, kClustered>(queue, gemm, tile_tokens, max_tiles)
                        : hopper::run<kKind, Weights, 1, kClustered>(queue, gemm, tile_tokens, max_tiles);
}

}  // namespace

void gemm_hopper(Queue& queue, const Gemm& gemm, int consumers, int tile_tokens, int max_tiles) {
  with_kind(gemm.kind, [&](auto kind) { run<kind.value>(queue, gemm, consumers, tile_tokens, max_tiles); });
}

void gemm_hopper_down_by_rows(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  constexpr GemmKind kKind = GemmKind::kDown;
  return tile_tokens > kWgmmaTokens
             ? hopper::run<kKind, Bf16Weights<false>, 2, true>(queue, gemm, tile_tokens, max_tiles)
             : hopper::run<kKind, Bf16Weights<false>, 2, false>(queue, gemm, tile_tokens, max_tiles);
}

}  // namespace moebius::cuda
