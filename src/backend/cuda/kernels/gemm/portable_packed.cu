// The portable GEMM's quantized weights.
#include "backend/cuda/kernels/gemm/portable.cuh"
#include "backend/cuda/kernels/gemm/widen.cuh"

namespace moebius::cuda {
namespace {

using portable::kThreads;

// Each thread copies some pieces of one row, and at most one vector of scales.
template <GemmKind kKind, typename T, typename Decoder>
class PackedWeights {
  using P = Panel<Decoder, T::kRows, T::kDepth>;
  static constexpr int kStripCopies = P::kSteps * P::kScaleCopies;
  static_assert(T::kRows / kStrip * kStripCopies <= kThreads && P::kPieces * T::kRows % kThreads == 0);

 public:
  static constexpr int kBytes = P::kBytes;
  static constexpr bool kHasLastFactors = Decoder::kHasRowScales || Decoder::kLastFactor != 1.0F;

  __device__ PackedWeights(const Gemm& gemm, int expert, int first_feature)
      : gemm_(gemm),
        expert_(expert),
        first_feature_(first_feature),
        codes_(source_of(threadIdx.x % T::kRows)),
        scales_(source_of(threadIdx.x / kStripCopies * kStrip % T::kRows)) {}

  __device__ void load(SharedAddress stage, int step) const {
    const Matrix& like = gemm_.weights[0];
    const int row = threadIdx.x % T::kRows;
#pragma unroll
    for (int first = 0; first < P::kPieces; first += kThreads / T::kRows) {
      const int within = first + (threadIdx.x / T::kRows);
      const int piece = (step * P::kPieces) + within;
      copy_async(stage + P::codes(row, within), codes_.codes(like.packed, row % kStrip, piece),
                 piece * P::kPieceColumns < like.columns);
    }
    if (const int strip = threadIdx.x / kStripCopies; strip < T::kRows / kStrip) {
      const int within = threadIdx.x % kStripCopies / P::kScaleCopies;
      const int column = (step * T::kDepth) + (within * kBand);
      const int byte = threadIdx.x % P::kScaleCopies * 16;
      copy_scales<Decoder>(stage + P::scales(strip, within) + byte, scales_.scales(like.packed, column) + byte,
                           column < like.columns);
    }
  }

  __device__ static Fragments read(SharedAddress stage, int row, int k) {
    return StripCodes<Decoder>::template read<P>(stage, row / kStrip, k / kBand).template widen<false>();
  }
  __device__ static void multiply(float (&sums)[4], const Fragments& weights, uint4 inputs) {
    multiply_step<Decoder::kLeavesFactor>(sums, weights, inputs);
  }

  __device__ float last_factor_of(int line) const {
    const StackedRow at = portable::row_of_line<kKind, T>(gemm_, first_feature_, line);
    return last_factor<Decoder>(gemm_.weights[at.matrix], expert_, at.row);
  }

 private:
  __device__ StripSource<Decoder> source_of(int line) const {
    const StackedRow at = portable::row_of_line<kKind, T>(gemm_, first_feature_, line);
    return {gemm_.weights[at.matrix], expert_, at.row};
  }

  const Gemm& gemm_;
  int expert_;
  int first_feature_;
  StripSource<Decoder> codes_;
  StripSource<Decoder> scales_;
};

template <GemmKind kKind, typename Decoder>
void run(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  using portable::Tile;
  // A linear's few blocks are bound by latency, so its steps are deeper. Every warp widens weights of its own.
  using Small = std::conditional_t<kKind == GemmKind::kLinear, Tile<64, 32, 256, 2, 1, 3>, Tile<128, 32, 128, 4, 1, 3>>;
  using Large = Tile<128, 128, 64, 4, 2, 4>;
  return tile_tokens == Small::kTokens
             ? portable::run<kKind, Small, PackedWeights<kKind, Small, Decoder>>(queue, gemm, max_tiles)
             : portable::run<kKind, Large, PackedWeights<kKind, Large, Decoder>>(queue, gemm, max_tiles);
}

}  // namespace

void gemm_portable_packed(Queue& queue, const Gemm& gemm, int tile_tokens, int max_tiles) {
  with_decoder(gemm.weights[0].packed.format.encoding, [&]<typename Decoder>(Decoder) {
    with_kind(gemm.kind, [&](auto kind) { run<kind.value, Decoder>(queue, gemm, tile_tokens, max_tiles); });
  });
}

}  // namespace moebius::cuda
