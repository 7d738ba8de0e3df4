// Exact mode's GEMM for a few tokens, on any card. A warp takes a strip of weight rows through the whole depth, with a
// ring of its own, and takes the tokens straight into registers. A block of gate-up has a warp for each of the two.
#include <algorithm>

#include "backend/cuda/kernels/exact/gemm.h"
#include "backend/cuda/kernels/gemm/widen.cuh"

namespace moebius::cuda {
namespace {

constexpr int kDepth = 256;  // of a patch
constexpr int kShallowStages = 4;
constexpr int kDeepStages = 8;

// A lane's pairs of its token: the right operands of a patch's products.
struct Inputs {
  std::uint32_t pairs[kDepth / 8];

  // Past the depth's end, weights are zeros and tokens repeat themselves.
  __device__ void load(const Bf16* token, int start, int depth) {
    const auto* own = reinterpret_cast<const std::uint32_t*>(token) + (lane_index() % 4);
#pragma unroll
    for (int band = 0; band < kDepth / kBand; ++band) {
      const int first = min(start + (band * kBand), depth - kBand) / 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[(band * 4) + i] = own[first + (i * 4)];
      }
    }
  }
  __device__ uint4 band(int i) const {
    return {pairs[4 * i], pairs[(4 * i) + 1], pairs[(4 * i) + 2], pairs[(4 * i) + 3]};
  }
};

class Bf16Strip {
 public:
  static constexpr int kPatchBytes = kStrip * kDepth * 2;

  // Rows past the matrix's end are zeros.
  __device__ Bf16Strip(const Matrix& matrix, int expert, int first_row)
      : source_(row_of(matrix.data, (expert * matrix.rows) + first_row, matrix.stride) + (lane_index() * 8)),
        stride_(matrix.stride),
        rows_(matrix.rows - first_row) {}

  __device__ void fetch(SharedAddress patch, int start, int depth) const {
    const SharedAddress target = patch + tile_offset<kStrip>(0, lane_index());
    const int rows = start + (lane_index() * 8) < depth ? rows_ : 0;
#pragma unroll
    for (int row = 0; row < kStrip; ++row) {
      copy_async_once(tile_step<kStrip>(target, row, 0), row_of(source_ + start, row, stride_), row < rows);
    }
  }

  __device__ static void multiply(SharedAddress patch, const Inputs& inputs, bool /*folds*/, float (&sums)[4]) {
    const SharedAddress mine = patch + tile_offset<kStrip>(lane_index() % 16, lane_index() / 16);
    uint4 weights[kDepth / 16];
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      weights[k] = load_matrices(tile_step<kStrip>(mine, 0, 2 * k));
    }
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      mma(sums, weights[k], inputs.pairs[2 * k], inputs.pairs[(2 * k) + 1]);
    }
  }

  __device__ static float factor(const Matrix& /*matrix*/, int /*expert*/, int /*row*/) { return 1.0F; }

 private:
  const Bf16* source_;
  int stride_;
  int rows_;
};

template <typename Decoder>
class PackedStrip {
  using P = Panel<Decoder, kStrip, kDepth>;
  static_assert(P::kSteps * P::kScaleCopies <= 32);

 public:
  static constexpr int kPatchBytes = P::kBytes;

  __device__ PackedStrip(const Matrix& matrix, int expert, int first_row)
      : like_(matrix.packed), source_(matrix, expert, first_row) {}

  __device__ void fetch(SharedAddress patch, int start, int depth) const {
    const int row = lane_index() % kStrip;
#pragma unroll
    for (int first = 0; first < P::kPieces; first += 32 / kStrip) {
      const int within = first + (lane_index() / kStrip);
      const int piece = (start / P::kPieceColumns) + within;
      copy_async_once(patch + P::codes(row, within), source_.codes(like_, row, piece),
                      piece * P::kPieceColumns < depth);
    }
    if (const int step = lane_index() / P::kScaleCopies; step < P::kSteps) {
      const int column = start + (step * kBand);
      const int byte = lane_index() % P::kScaleCopies * 16;
      copy_scales<Decoder>(patch + P::scales(0, step) + byte, source_.scales(like_, column) + byte, column < depth);
    }
  }

  __device__ static void multiply(SharedAddress patch, const Inputs& inputs, bool folds, float (&sums)[4]) {
    return folds && Decoder::kLeavesFactor ? multiply_as<true>(patch, inputs, sums)
                                           : multiply_as<false>(patch, inputs, sums);
  }

  __device__ static float factor(const Matrix& matrix, int expert, int row) {
    return last_factor<Decoder>(matrix, expert, row);
  }

 private:
  template <bool kFolded>
  __device__ static void multiply_as(SharedAddress patch, const Inputs& inputs, float (&sums)[4]) {
#pragma unroll
    for (int step = 0; step < P::kSteps; ++step) {
      multiply_step<Decoder::kLeavesFactor && !kFolded>(
          sums, StripCodes<Decoder>::template read<P>(patch, 0, step).template widen<kFolded>(), inputs.band(step));
    }
  }

  const Packed& like_;
  StripSource<Decoder> source_;
};

struct Chaining {
  int stages = kShallowStages;
  int ring_bytes = 0;  // of a warp
  bool folds = false;
};

// Lanes 4 * t to 4 * t + 3 bring token t's row and scale.
__device__ void write_strip(const Gemm& gemm, const float (&sums)[4], int first_feature, int tokens, int row,
                            float scale) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = (lane_index() % 4 * 2) + (i % 2);
    const int feature = first_feature + (lane_index() / 4) + (i / 2 * 8);
    const std::int64_t place = (std::int64_t{__shfl_sync(kAllLanes, row, token * 4)} * gemm.output_stride) + feature;
    const float value = sums[i] * __shfl_sync(kAllLanes, scale, token * 4);
    if (token >= tokens || feature >= gemm.features) {
      continue;
    }
    if (gemm.float_outputs != nullptr) {
      gemm.float_outputs[place] = value;
    } else {
      reinterpret_cast<__nv_bfloat16*>(gemm.outputs)[place] = __float2bfloat16(value);
    }
  }
}

// The first warp's gates become the activations.
__device__ void activate_strip(const Gemm& gemm, float (&sums)[4], SharedAddress second_ring, int expert,
                               int first_feature) {
  float4& shared = shared_pointer<float4>(second_ring)[lane_index()];
  if (warp_index() == 1) {
    shared = {sums[0], sums[1], sums[2], sums[3]};
  }
  __syncthreads();
  float ups[4] = {shared.x, shared.y, shared.z, shared.w};
  const GateAdjuster adjuster(gemm, expert);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!gemm.gating.is_plain()) {
      adjuster.adjust(sums[i], ups[i], adjuster.biases(first_feature + (lane_index() / 4) + (i / 2 * 8)));
    }
    sums[i] = swiglu(sums[i], ups[i]);
  }
  __syncthreads();
}

template <typename Strip>
__device__ void multiply_tile(const Gemm& gemm, const Chaining& chaining, const TokenTile& tile) {
  const bool linear = gemm.kind == GemmKind::kLinear;
  const bool gated = gemm.kind == GemmKind::kGateUp;
  const int first_feature = (gated ? blockIdx.x : (blockIdx.x * (blockDim.x / 32)) + warp_index()) * kStrip;
  const StackedRow at =
      linear ? find_feature(gemm, first_feature) : StackedRow{gated ? warp_index() : 0, first_feature};
  const Matrix& matrix = gemm.weights[at.matrix];
  const Strip strip(matrix, tile.expert, at.row);
  const SharedAddress ring = shared_base() + (warp_index() * chaining.ring_bytes);
  const auto fetch = [&](int stage, int start) {
    if (start < gemm.depth) {
      strip.fetch(ring + (stage * Strip::kPatchBytes), start, gemm.depth);
    }
    commit_copies();
  };

  const int own = tile.first + min(lane_index() / 4, tile.count - 1);
  const int row = linear ? own : gemm.groups.pairs[own];
#pragma unroll 1
  for (int stage = 0; stage < chaining.stages; ++stage) {
    if (linear) {  // so as not to hold up the few loads of a kernel that is still running
      await_copies<3>();
    }
    fetch(stage, stage * kDepth);
  }
  const float factors[2] = {Strip::factor(matrix, tile.expert, at.row + (lane_index() / 4)),
                            Strip::factor(matrix, tile.expert, at.row + (lane_index() / 4) + 8)};
  if (!gated) {
    await_tokens<GemmKind::kLinear>(gemm);
  }

  const Bf16* token = row_of(gemm.inputs, gated ? row / gemm.experts_per_token : row, gemm.depth);
  const float scale = gated ? gemm.routing_weights[row] : gemm.scale;
  float sums[4] = {};
  Inputs next;
  next.load(token, 0, gemm.depth);
#pragma unroll 2
  for (int start = 0, stage = 0; start < gemm.depth; start += kDepth, stage = (stage + 1) & (chaining.stages - 1)) {
    const Inputs inputs = next;
    next.load(token, start + kDepth, gemm.depth);
    __syncwarp();  // keeps those loads ahead of the wait
    chaining.stages == kDeepStages ? await_copies<kDeepStages - 1>() : await_copies<kShallowStages - 1>();
    __syncwarp();
    Strip::multiply(ring + (stage * Strip::kPatchBytes), inputs, chaining.folds, sums);
    __syncwarp();
    fetch(stage, start + (chaining.stages * kDepth));
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = __fmul_rn(sums[i], factors[i / 2]);
  }
  if (gated) {
    activate_strip(gemm, sums, shared_base() + chaining.ring_bytes, tile.expert, first_feature);
  }
  write_strip(gemm, sums, first_feature, gated && warp_index() == 1 ? 0 : tile.count, row, scale);
}

template <typename Strip>
__global__ __launch_bounds__(64) void chained_kernel(const __grid_constant__ Gemm gemm, const Chaining chaining) {
  // The groups come from the kernel before gate-up, and are complete when gate-up releases down.
  if (gemm.kind == GemmKind::kGateUp) {
    await_inputs();
    release_next_kernel();
  } else if (gemm.kind == GemmKind::kDown) {
    keep_count<GemmKind::kDown>(gemm);
  }
  const bool linear = gemm.kind == GemmKind::kLinear;
  const auto tile_at = [&](int index) {
    return linear ? token_tile<GemmKind::kLinear>(gemm, index, kThinTokens) : gemm.groups.tiles[index];
  };
  TokenTile tile = tile_at(blockIdx.y);
  const int tiles = linear ? gridDim.y : gemm.groups.totals->tiles;
  if (tiles == 0) {
    await_inputs();
  }
  for (int index = blockIdx.y; index < tiles;) {
    multiply_tile<Strip>(gemm, chaining, tile);
    if (index += gridDim.y; index < tiles) {
      tile = tile_at(index);
    }
  }
  keep_order<GemmKind::kLinear>(gemm);
}

template <typename Strip>
void run(Queue& queue, const Gemm& gemm, int tiles) {
  const int warps = gemm.kind == GemmKind::kLinear ? 1 : 2;
  const dim3 grid(ceil_div(gemm.features, gemm.kind == GemmKind::kDown ? 2 * kStrip : kStrip), tiles);
  // Few warps keep memory busy only with long rings.
  const bool deep = warps == 1 && std::int64_t{grid.x} * grid.y <= 3 * queue.multiprocessors();
  Chaining chaining{.stages = deep ? kDeepStages : kShallowStages, .folds = queue.hopper()};
  chaining.ring_bytes = std::min(chaining.stages, ceil_div(gemm.depth, kDepth)) * Strip::kPatchBytes;
  launch<chained_kernel<Strip>>(
      queue, {grid, warps * 32, (std::size_t{1} * warps * chaining.ring_bytes) + kSharedSlack}, gemm, chaining);
}

}  // namespace

void gemm_chained(Queue& queue, const Gemm& gemm, int tiles) {
  check(gemm.splits == 1 && gemm.depth % kBand == 0, "a chain takes the whole depth, which is whole bands");
  if (!gemm.weights[0].is_quantized()) {
    return run<Bf16Strip>(queue, gemm, tiles);
  }
  with_decoder(gemm.weights[0].packed.format.encoding,
               [&]<typename Decoder>(Decoder) { run<PackedStrip<Decoder>>(queue, gemm, tiles); });
}

}  // namespace moebius::cuda
