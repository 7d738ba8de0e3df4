// The GEMM for a few tokens and BF16 weights, on any card. It only streams weights, so what counts is how early they
// are asked for and how little is left to do once the tokens exist. A block makes a few features, and its warps divide
// the depth: each fetches a patch of weights of its own, if it can while the previous kernel still runs, and takes the
// tokens straight into registers. Warps synchronise once, to add up. Past the depth's end, weights are zeros and tokens
// repeat themselves.
#include <algorithm>

#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/mma.cuh"

namespace moebius::cuda {
namespace {

constexpr int kPatchBytes = 8192;
constexpr int kMaxWarps = 12;  // whose patches fit the least shared memory that an Ampere card has

// A patch is sixteen copies. Asked for all at once, a matrix queues in memory ahead of the few loads of the kernel that
// is still running, and holds that up for as long as the whole matrix takes. So the blocks that can start beside that
// kernel keep just enough of their first patch in flight.
constexpr int kPatchCopies = 16;
struct Pacing {
  int blocks = 0;                // the first ones, that pace themselves
  int in_flight = kPatchCopies;  // of a warp's copies
};

__device__ inline void pace(int copy, int in_flight) {
#if __CUDA_ARCH__ >= 900
  if (copy < kPatchCopies - 1 && in_flight < kPatchCopies) {
    commit_copies();
    if (in_flight < 4) {
      await_copies<2>();
    } else if (in_flight < 6) {
      await_copies<3>();
    } else if (in_flight < 8) {
      await_copies<5>();
    } else {
      await_copies<7>();
    }
  }
#endif
}

// Sixteen rows of weights: as many features of a linear, or eight of gate above the same eight of up.
template <GemmKind kKind>
class RowPatch {
  static constexpr int kRowBytes = kPatchBytes / 16;

 public:
  static constexpr int kFeatures = kKind == GemmKind::kGateUp ? 8 : 16;
  static constexpr int kDepth = kRowBytes / 2;
  static constexpr int kProducts = 1;

  // Rows past the matrix's end are zeros.
  __device__ RowPatch(const Gemm& gemm, int expert, int first_feature) : depth_(gemm.depth) {
    const StackedRow at = kKind == GemmKind::kLinear ? find_feature(gemm, first_feature) : StackedRow{0, first_feature};
    const Matrix& matrix = gemm.weights[at.matrix];
    const int row = (expert * matrix.rows) + at.row;
    stride_ = matrix.stride;
    rows_ = kKind == GemmKind::kLinear ? matrix.rows - at.row : 16;
    upper_ = row_of(matrix.data, row, stride_);
    lower_ = kKind == GemmKind::kLinear ? row_of(upper_, 8, stride_) : row_of(gemm.weights[1].data, row, stride_);
  }

  // Odd rows have their 64-byte pieces swapped in pairs, so that two rows read together use different banks.
  __device__ void fetch(SharedAddress patch, int start, int in_flight = kPatchCopies) const {
    const int k = start + (lane_index() * 8);
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      copy_async_once(((patch + (lane_index() * 16)) ^ (row % 2 * 64)) + (row * kRowBytes),
                      row_of((row < 8 ? upper_ : lower_) + k, row % 8, stride_), k < depth_ && row < rows_);
      pace(row, in_flight);
    }
  }

  // A product does not mind the order of its terms, so a lane takes whole vectors of both operands as they lie.
  __device__ void multiply(SharedAddress patch, int start, const Bf16* token, float (&sums)[kProducts][4]) const {
    const int first = (start / 8) + (lane_index() % 4);
    uint4 inputs[kDepth / 32];
#pragma unroll
    for (int i = 0; i < kDepth / 32; ++i) {
      inputs[i] = load_vector(token, min(first + (i * 4), (depth_ / 8) - 1));
    }
    __syncwarp();  // keeps those loads ahead of the wait
    await_copies<0>();
    __syncwarp();
    const int row = lane_index() / 4;
    const SharedAddress mine = patch + (row * kRowBytes) + (row % 2 * 64) + (lane_index() % 4 * 16);
#pragma unroll
    for (int i = 0; i < kDepth / 32; ++i) {
      const uint4* weights = shared_pointer<uint4>((mine ^ (i % 2 * 64)) + (i / 2 * 128));
      const uint4 upper = weights[0];
      const uint4 lower = weights[8 * kRowBytes / 16];
      mma(sums[0], {upper.x, lower.x, upper.y, lower.y}, inputs[i].x, inputs[i].y);
      mma(sums[0], {upper.z, lower.z, upper.w, lower.w}, inputs[i].z, inputs[i].w);
    }
  }

 private:
  const Bf16* upper_;
  const Bf16* lower_;
  int stride_;
  int rows_;
  int depth_;
};

// A square of the down projection, which is stored as [depth][features].
class SquarePatch {
 public:
  static constexpr int kFeatures = 64;
  static constexpr int kDepth = 64;
  static constexpr int kProducts = kFeatures / 16;

  // Columns past the matrix's end repeat its last.
  __device__ SquarePatch(const Gemm& gemm, int expert, int first_feature)
      : stride_(gemm.weights[0].stride),
        depth_(gemm.depth),
        column_(row_of(gemm.weights[0].data, expert * depth_, stride_) +
                min(first_feature + (lane_index() % 8 * 8), gemm.features - 8)) {}

  __device__ void fetch(SharedAddress patch, int start, int in_flight = kPatchCopies) const {
    const int first = start + (lane_index() / 8);
    const Bf16* source = row_of(column_, first, stride_);
    const SharedAddress target = patch + tile_offset<kDepth>(lane_index() / 8, lane_index() % 8);
#pragma unroll
    for (int line = 0; line < kDepth; line += 4) {
      copy_async_once(tile_step<kDepth>(target, line, 0), row_of(source, line, stride_), line < depth_ - first);
      pace(line / 4, in_flight);
    }
  }

  __device__ void multiply(SharedAddress patch, int start, const Bf16* token, float (&sums)[kProducts][4]) const {
    const int lane = lane_index();
    std::uint32_t inputs[kDepth / 8];
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      inputs[i] =
          reinterpret_cast<const std::uint32_t*>(token)[min((start / 2) + (lane % 4) + (i * 4), (depth_ / 2) - 1)];
    }
    __syncwarp();  // keeps those loads ahead of the wait
    await_copies<0>();
    __syncwarp();
    const SharedAddress mine = patch + tile_offset<kDepth>((lane / 16 * 8) + (lane % 8), lane / 8 % 2);
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
      for (int m = 0; m < kProducts; ++m) {
        mma(sums[m], load_matrices_transposed(tile_step<kDepth>(mine, k, 2 * m)), inputs[k / 8], inputs[(k / 8) + 1]);
      }
    }
  }

 private:
  int stride_;
  int depth_;
  const Bf16* column_;
};

template <GemmKind kKind>
using Patch = std::conditional_t<kKind == GemmKind::kDown, SquarePatch, RowPatch<kKind>>;

// Adds up the warps' sums of sixteen weight rows, which lie at `sums` in each one's patch, and writes them. Lanes
// 4 * t to 4 * t + 3 bring token t's row and scale.
template <GemmKind kKind>
__device__ void write_product(const Gemm& gemm, SharedAddress sums, int first_feature, const TokenTile& tile, int row,
                              float scale) {
  float4 total{};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp < blockDim.x / 32) {
      const float4 part = shared_pointer<float4>(sums + (warp * kPatchBytes))[lane_index()];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
  if (kKind == GemmKind::kGateUp && !gemm.gating.is_plain()) {
    const GateAdjuster adjuster(gemm, tile.expert);
    const std::uint32_t biases = adjuster.biases(first_feature + (lane_index() / 4));
    adjuster.adjust(total.x, total.z, biases);
    adjuster.adjust(total.y, total.w, biases);
  }
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int token = (lane_index() % 4 * 2) + odd;
    const std::int64_t start =
        static_cast<std::int64_t>((__shfl_sync(kAllLanes, row, token * 4) * gemm.splits) + blockIdx.z) *
        gemm.output_stride;
    const float token_scale = __shfl_sync(kAllLanes, scale, token * 4);
    const auto write = [&](int feature, float value) {
      if (token >= tile.count || feature >= gemm.features) {
        return;
      }
      if (kKind == GemmKind::kLinear && gemm.float_outputs != nullptr) {
        gemm.float_outputs[start + feature] = value * token_scale;
      } else {
        reinterpret_cast<__nv_bfloat16*>(gemm.outputs)[start + feature] = __float2bfloat16(value * token_scale);
      }
    };
    const int feature = first_feature + (lane_index() / 4);
    const float upper = odd == 0 ? total.x : total.y;
    const float lower = odd == 0 ? total.z : total.w;
    if constexpr (kKind == GemmKind::kGateUp) {
      write(feature, swiglu(upper, lower));
    } else {
      write(feature, upper);
      write(feature + 8, lower);
    }
  }
}

template <GemmKind kKind>
__device__ void multiply_tile(const Gemm& gemm, const TokenTile& tile, const Pacing& pacing, bool paced) {
  using P = Patch<kKind>;
  const int warps = blockDim.x / 32;
  const int first_feature = blockIdx.x * P::kFeatures;
  const Range steps = steps_of_split(gemm.depth, kKind == GemmKind::kLinear ? gemm.splits : 1, blockIdx.z, P::kDepth);
  const int first = (steps.first + warp_index()) * P::kDepth;
  const int end = steps.end() * P::kDepth;
  const SharedAddress patch = shared_base() + (warp_index() * kPatchBytes);

  const P weights(gemm, tile.expert, first_feature);
  const int row = output_row<kKind>(gemm, tile, min(lane_index() / 4, tile.count - 1));
  if (first < end) {
    if (kKind != GemmKind::kGateUp && paced) {  // nothing runs beside gate-up
      weights.fetch(patch, first, pacing.in_flight);
    } else {
      weights.fetch(patch, first);
    }
  }
  commit_copies();
  const Bf16* token = row_of(gemm.inputs, input_row<kKind>(gemm, row), gemm.depth);
  if constexpr (kKind != GemmKind::kGateUp) {
    await_tokens<kKind>(gemm);
  } else {
    GateAdjuster(gemm, tile.expert).prefetch(first_feature);
  }

  const float scale = kKind == GemmKind::kGateUp ? gemm.routing_weights[row] : gemm.scale;
  float sums[P::kProducts][4] = {};
  for (int start = first; start < end;) {
    weights.multiply(patch, start, token, sums);
    __syncwarp();
    start += warps * P::kDepth;
    if (start < end) {
      weights.fetch(patch, start);
      commit_copies();
    }
  }

#pragma unroll
  for (int m = 0; m < P::kProducts; ++m) {
    shared_pointer<float4>(patch)[(m * 32) + lane_index()] = {sums[m][0], sums[m][1], sums[m][2], sums[m][3]};
  }
  __syncthreads();
  for (int m = warp_index(); m < P::kProducts; m += warps) {
    write_product<kKind>(gemm, shared_base() + (m * 512), first_feature + (m * 16), tile, row, scale);
  }
}

template <GemmKind kKind>
__global__ __launch_bounds__(kMaxWarps * 32, 2) void gemm_kernel(const __grid_constant__ Gemm gemm,
                                                                 const Pacing pacing) {
  // The groups come from the kernel before gate-up, and are complete when gate-up releases down.
  if constexpr (kKind == GemmKind::kGateUp) {
    await_inputs();
    release_next_kernel();
  }
  TokenTile tile = token_tile<kKind>(gemm, blockIdx.y, kThinTokens);
  const int tiles = kKind == GemmKind::kLinear ? gridDim.y : gemm.groups.totals->tiles;
  keep_count<kKind>(gemm);
  if (tiles == 0) {
    await_inputs();
  }
  for (int index = blockIdx.y; index < tiles;) {
    multiply_tile<kKind>(gemm, tile, pacing, block_number() < pacing.blocks && index == blockIdx.y);
    index += gridDim.y;
    if (kKind != GemmKind::kLinear && index < tiles) {
      tile = token_tile<kKind>(gemm, index, kThinTokens);
      __syncthreads();
    }
  }
  keep_order<kKind>(gemm);
}

template <GemmKind kKind>
void run(Queue& queue, const Gemm& gemm, int tiles) {
  using P = Patch<kKind>;
  constexpr int kResidentWarps = 2 * kMaxWarps;     // of a multiprocessor
  constexpr int kPacedCopies = 3 * kResidentWarps;  // likewise
  const dim3 grid(ceil_div(gemm.features, P::kFeatures), tiles, gemm.splits);
  const int blocks = std::max<int>(grid.x * grid.y * grid.z, 1);
  const int patches = ceil_div(ceil_div(gemm.depth, P::kDepth), gemm.splits);
  const bool all_fit = std::int64_t{blocks} * patches <= kResidentWarps * queue.multiprocessors();
  // Each block of gate-up starts by looking its tile up, so there are better fewer waves of them.
  const int least_rounds = kKind == GemmKind::kGateUp && !all_fit ? 2 : 1;
  const int warps = ceil_div(patches, std::max(ceil_div(patches, kMaxWarps), least_rounds));

  Pacing pacing{.blocks = std::min(blocks, kResidentWarps / warps * queue.multiprocessors())};
  // The down projection has only gate-up to hold up, so one that can fetch everything ahead does.
  if (kKind != GemmKind::kDown || !all_fit || warps < patches) {
    pacing.in_flight = kPacedCopies * queue.multiprocessors() / (pacing.blocks * warps);
  }
  launch<gemm_kernel<kKind>>(queue, {grid, warps * 32, (std::size_t{kPatchBytes} * warps) + kSharedSlack}, gemm,
                             pacing);
}

}  // namespace

void gemm_thin(Queue& queue, const Gemm& gemm, int tiles) {
  with_kind(gemm.kind, [&](auto kind) { run<kind.value>(queue, gemm, tiles); });
}

}  // namespace moebius::cuda
