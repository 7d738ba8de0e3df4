// The Hopper GEMM's quantized weights, which consumers widen into registers while their last products run.
#include "backend/cuda/kernels/gemm/hopper.cuh"
#include "backend/cuda/kernels/gemm/widen.cuh"

namespace moebius::cuda {
namespace {

using hopper::Problem;

template <typename Decoder>
struct PackedWeights {
  static constexpr int kConsumers = 2;
  using P = Panel<Decoder, kConsumers * 2 * kSlab, kSlab>;
  static constexpr int kConsumerBytes = round_up(P::kBytes, 1024) / kConsumers;
  static constexpr int kMaxTokens = kPackedTokens;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr int kFillers = 1 + 32;
  static constexpr int kRegisters = 224;  // of a consumer
  static constexpr bool kHasLastFactors = Decoder::kHasRowScales || Decoder::kLastFactor != 1.0F;

  static constexpr int next_width(int tokens) { return tokens + (tokens < 32 ? 16 : 32); }

  // The copy engine brings the codes, and each lane the scales of one strip and step.
  template <GemmKind kKind, typename S>
  __device__ static void fetch(const Problem& problem, SharedAddress base, Ring<S::kStages> ring) {
    constexpr int kSlabs = kConsumers * 2;
    const Gemm& gemm = problem.gemm;
    const int strip = lane_index() / P::kSteps;
    const int step = lane_index() % P::kSteps;
    hopper::schedule_of<kKind, S>(problem, base).for_each([&](const Work& work) {
      StackedRow at[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        at[slab] = slab_start<kKind>(gemm, work, slab);
      }
      const StackedRow own = slab_start<kKind>(gemm, work, strip * kStrip / kSlab);
      const StripSource<Decoder> source(gemm.weights[own.matrix], work.tile.expert, own.row + (strip * kStrip % kSlab));
      for (int k = work.steps.first * kSlab; k < work.steps.end() * kSlab; k += kSlab, ring.advance()) {
        const SharedAddress stage = base + (ring.stage * S::kStageBytes);
        const Barrier filled = ring.filled(ring.stage);
        ring.await_drained();
        if (elect_one()) {
          filled.arrive_expecting(P::kCodeBytes);
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab) {
            copy_codes(stage + P::codes(slab * kSlab, 0), &problem.maps[at[slab].matrix], k / P::kPieceColumns,
                       at[slab].row / kBand, work.tile.expert, filled);
          }
        }
#pragma unroll
        for (int copy = 0; copy < P::kScaleCopies; ++copy) {
          const int column = k + (step * kBand);
          copy_scales<Decoder>(stage + P::scales(strip, step) + (copy * 16),
                               source.scales(gemm.weights[0].packed, column) + (copy * 16), column < gemm.depth);
        }
        filled.arrive_after_copies();
      }
    });
    commit_copies();
    await_copies<0>();
  }

  // Leaves one group of products running, having called first_done() once those of earlier stages are over.
  template <GemmKind kKind, int kTokens, int kSums, typename Done>
  __device__ static void multiply(float (&sums)[2][kSums], SharedAddress stage, int consumer, std::uint64_t tokens,
                                  bool /*accumulate*/, Done earlier_done) {
    // Codes are read a turn ahead. Shared memory is busy feeding the tensor cores, so a read takes long.
    const auto read = [&](int i) {
      const int strip = (((consumer * 2) + (i % 2)) * kSlab / kStrip) + (warp_index() % 4);
      return StripCodes<Decoder>::template read<P>(stage, strip, i / 2);
    };
    StripCodes<Decoder> next = read(0);
#pragma unroll
    for (int i = 0; i < 2 * P::kSteps; ++i) {
      const int slab = i % 2;
      const int step = i / 2;
      const StripCodes<Decoder> codes = next;
      if (i + 1 < 2 * P::kSteps) {
        next = read(i + 1);
      }
      const Fragments weights = codes.template widen<true>();
      begin_wgmmas();
      wgmma<kTokens>(sums[slab], weights.first, tokens + (step * 4));
      wgmma<kTokens>(sums[slab], weights.second, tokens + (step * 4) + 2);
      commit_wgmmas();
      await_wgmmas<1>();
      if (i == 0) {
        earlier_done();
      }
    }
  }

  __device__ static float last_factor_of(const Matrix& matrix, int expert, int row) {
    return last_factor<Decoder>(matrix, expert, row);
  }
#endif

  static CUtensorMap map(const Matrix& matrix, int experts) { return map_codes(matrix, experts, P::kPieces); }
};

}  // namespace

void gemm_hopper_packed(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  with_decoder(gemm.weights[0].packed.format.encoding, [&]<typename Decoder>(Decoder) {
    using Weights = PackedWeights<Decoder>;
    with_kind(gemm.kind, [&](auto kind) {
      hopper::run<kind.value, Weights, Weights::kConsumers, false>(queue, gemm, tile_tokens, max_tiles);
    });
  });
}

}  // namespace moebius::cuda
