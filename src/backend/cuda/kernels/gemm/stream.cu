// The GEMM for a few tokens and quantized weights, on any card.
//
// Widening costs about two instructions a weight, so unlike the thin kernel this one has few to spare. Each warp
// streams patches of some weight rows through a ring of its own, with one pointer a lane, and takes the tokens straight
// into registers. Only where that would leave the card too few warps do a block's warps divide the depth.
#include <algorithm>

#include "backend/cuda/kernels/gemm/widen.cuh"

namespace moebius::cuda {
namespace {

constexpr int kDepth = kLongestRun;  // of a patch
constexpr int kSteps = kDepth / kBand;
constexpr int kMaxWarps = 16;
constexpr int kMaxStages = 4;

using Inputs = uint4[kSteps];

// Waits for all of this thread's committed groups but the last `pending`.
__device__ void await_all_but(int pending) {
  static_assert(kMaxStages == 4);
  if (pending == 0) {
    await_copies<0>();
  } else if (pending == 1) {
    await_copies<1>();
  } else if (pending == 2) {
    await_copies<2>();
  } else {
    await_copies<3>();
  }
}

// A block's weights are kLines rows. Those of gate-up are strips of gate and of up by turns.
template <GemmKind kKind, typename Decoder, int kLines>
struct Lines {
  using P = Panel<Decoder, kLines, kDepth>;
  static constexpr bool kGated = kKind == GemmKind::kGateUp;
  static constexpr int kFeatures = kGated ? kLines / 2 : kLines;
  static constexpr int kStrips = kLines / kStrip;
  static constexpr int kPasses = ceil_div(kLines, 32);  // of a warp with a line in each lane

  __device__ static StackedRow row_of_line(const Gemm& gemm, int line) {
    const int first = blockIdx.x * kFeatures;
    if constexpr (kGated) {
      return {line / kStrip % 2, first + (line / 32 * kStrip) + (line % kStrip)};
    }
    const StackedRow at = kKind == GemmKind::kLinear ? find_feature(gemm, first) : StackedRow{0, first};
    return {at.matrix, at.row + line};
  }

  // A row's 32 columns of FP8 are two pieces, which are read together and so must use different banks.
  __device__ static SharedAddress swizzled(SharedAddress codes, int piece) {
    return sizeof(typename Decoder::Octet) == 8 ? codes ^ (piece % 2 * 64) : codes;
  }
};

// A lane's part in fetching every so many patches, from some column on.
template <GemmKind kKind, typename Decoder, int kLines>
class Fetcher {
  using L = Lines<kKind, Decoder, kLines>;
  using P = typename L::P;
  static constexpr int kPiecesAtOnce = ceil_div(32, kLines);
  static constexpr int kStripCopies = kSteps * P::kScaleCopies;
  static constexpr int kScalePasses = ceil_div(L::kStrips * kStripCopies, 32);

 public:
  __device__ Fetcher(const Gemm& gemm, int expert, int column, int stride)
      : like_(gemm.weights[0].packed), column_(column), stride_(stride) {
    const auto source = [&](int line) {
      const StackedRow at = L::row_of_line(gemm, line);
      return StripSource<Decoder>(gemm.weights[at.matrix], expert, at.row);
    };
#pragma unroll
    for (int pass = 0; pass < L::kPasses; ++pass) {
      codes_[pass] =
          source(line(pass)).codes(like_, lane_index() % kStrip, (column / P::kPieceColumns) + first_piece());
    }
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      scales_[pass] =
          source(scale_strip(pass) % L::kStrips * kStrip).scales(like_, column + (scale_step() * kBand)) + scale_byte();
    }
  }

  // Commits a group of copies, which is empty from `end` on. Columns past `end` are zeros.
  __device__ void fetch(SharedAddress patch, int end) {
    const int piece_stride = kKind == GemmKind::kDown ? like_.codes.run_stride : kBand * kPieceBytes;
    if (const int columns = end - column_; columns > 0) {
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        if (scale_strip(pass) < L::kStrips) {
          copy_scales<Decoder>(patch + P::scales(scale_strip(pass), scale_step()) + scale_byte(), scales_[pass],
                               scale_step() * kBand < columns);
        }
        scales_[pass] = row_of(scales_[pass], runs_in(like_, stride_), like_.scales.run_stride);
      }
#pragma unroll
      for (int pass = 0; pass < L::kPasses; ++pass) {
#pragma unroll
        for (int piece = 0; piece < P::kPieces; piece += kPiecesAtOnce) {
          copy_async_once(patch + L::swizzled(P::codes(line(pass), first_piece()), first_piece() + (piece % 2)) +
                              P::codes(0, piece),
                          row_of(codes_[pass], piece, piece_stride),
                          (first_piece() + piece) * P::kPieceColumns / kBand * kBand < columns);
        }
        codes_[pass] = row_of(codes_[pass], stride_ / P::kPieceColumns, piece_stride);
      }
      column_ += stride_;
    }
    commit_copies();
  }

 private:
  __device__ static int line(int pass) { return (pass * 32) + (lane_index() % kLines); }
  __device__ static int first_piece() { return lane_index() / kLines; }
  __device__ static int scale_strip(int pass) { return ((pass * 32) + lane_index()) / kStripCopies; }
  __device__ static int scale_step() { return lane_index() % kStripCopies / P::kScaleCopies; }
  __device__ static int scale_byte() { return lane_index() % P::kScaleCopies * 16; }

  const Packed& like_;
  int column_;
  unsigned stride_;
  const std::byte* codes_[L::kPasses];
  const std::byte* scales_[kScalePasses];
};

// A product does not mind the order of its terms, so a lane takes a whole octet of a row, and the same eight columns
// of its token.
template <typename L, typename Decoder>
__device__ void multiply_patch(SharedAddress patch, const Inputs& inputs, float (&sums)[L::kStrips][4]) {
  using P = typename L::P;
  using Octet = typename Decoder::Octet;
  const int row = lane_index() / 4;
  const int byte = lane_index() % 4 * sizeof(Octet);
  const SharedAddress mine =
      patch + L::swizzled(P::codes(row, byte / kPieceBytes), byte / kPieceBytes) + (byte % kPieceBytes);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int strip = 0; strip < L::kStrips; ++strip) {
      std::uint32_t pairs[2][4];
      float factors[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const Octet octet =
            *shared_pointer<Octet>(mine + P::codes((strip * kStrip) + (lower * 8), step * kBand / P::kPieceColumns));
        const RowScale scale = Decoder::scale(patch + P::scales(strip, step), row + (lower * 8), lane_index() % 4 / 2);
        factors[lower] = scale.factor;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[lower][i] = Decoder::pair(octet, i, scale);
        }
      }
      multiply_step<Decoder::kLeavesFactor>(sums[strip], fragments_of(pairs, factors), inputs[step]);
    }
  }
}

__device__ void load_inputs(const Bf16* token, int columns, Inputs& inputs) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    inputs[step] = step * kBand < columns ? load_vector(token, step * 4) : uint4{};
  }
}

// Adds up the warps' sums through their rings, and writes them. Lane 4 * t brings token t's row and scale, and each
// lane the last factors of its lines.
template <GemmKind kKind, typename L>
__device__ void write_sums(const Gemm& gemm, const float (&sums)[L::kStrips][4], int ring_bytes, int tokens, int row,
                           float scale, const float (&factors)[L::kPasses]) {
  constexpr int kLines = L::kStrips * kStrip;
  constexpr int kStride = kLines + 4;
  static_assert(kThinTokens * kStride * 4 <= L::P::kBytes);
  const int lane = lane_index();
  const int warps = blockDim.x / 32;
  float* own =
      shared_pointer<float>(shared_base() + (warp_index() * ring_bytes)) + (lane % 4 * 2 * kStride) + (lane / 4);
#pragma unroll
  for (int i = 0; i < L::kStrips * 4; ++i) {
    own[(i % 2 * kStride) + (i / 2 * 8)] = sums[i / 4][i % 4];
  }
  __syncthreads();
  for (int token = warp_index(); token < tokens; token += warps) {
    const std::int64_t start =
        static_cast<std::int64_t>((__shfl_sync(kAllLanes, row, token * 4) * gemm.splits) + blockIdx.z) *
        gemm.output_stride;
    const float token_scale = __shfl_sync(kAllLanes, scale, token * 4);
#pragma unroll
    for (int pass = 0; pass < L::kPasses; ++pass) {
      const int line = (pass * 32) + (lane % kLines);
      float total = 0.0F;
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) {
        total += shared_pointer<float>(shared_base() + (warp * ring_bytes))[(token * kStride) + line];
      }
      total *= factors[pass];
      if constexpr (L::kGated) {
        total = swiglu(total, __shfl_down_sync(kAllLanes, total, kStrip));
      }
      constexpr int kWriters = L::kFeatures / L::kPasses;
      if (const int feature = (blockIdx.x * L::kFeatures) + (pass * kWriters) + lane;
          lane >= kWriters || feature >= gemm.features) {
        continue;
      } else if (kKind == GemmKind::kLinear && gemm.float_outputs != nullptr) {
        gemm.float_outputs[start + feature] = total * token_scale;
      } else {
        reinterpret_cast<__nv_bfloat16*>(gemm.outputs)[start + feature] = __float2bfloat16(total * token_scale);
      }
    }
  }
}

struct Ring {
  int stages;
  int split_depth;
  bool paced;
};

template <GemmKind kKind, typename Decoder, int kLines>
__global__ __maxnreg__(kLines > 32 ? 128 : 96) void gemm_kernel(const __grid_constant__ Gemm gemm, const Ring ring) {
  using L = Lines<kKind, Decoder, kLines>;
  const int ring_bytes = ring.stages * L::P::kBytes;
  const SharedAddress first_patch = shared_base() + (warp_index() * ring_bytes);
  const int stride = blockDim.x / 32 * kDepth;
  const int first = (blockIdx.z * ring.split_depth) + (warp_index() * kDepth);
  const int end = min(static_cast<int>(blockIdx.z + 1) * ring.split_depth, gemm.depth);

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
    const int row = output_row<kKind>(gemm, tile, min(lane_index() / 4, tile.count - 1));
    Fetcher<kKind, Decoder, kLines> fetcher(gemm, tile.expert, first, stride);
#pragma unroll 1
    for (int stage = 0; stage < ring.stages; ++stage) {
      if (ring.paced) {
        await_copies<0>();
      }
      fetcher.fetch(first_patch + (stage * L::P::kBytes), end);
    }
    float factors[L::kPasses];
#pragma unroll
    for (int pass = 0; pass < L::kPasses; ++pass) {
      const StackedRow at = L::row_of_line(gemm, (pass * 32) + (lane_index() % kLines));
      factors[pass] = last_factor<Decoder>(gemm.weights[at.matrix], tile.expert, at.row);
    }
    const Bf16* token = row_of(gemm.inputs, input_row<kKind>(gemm, row), gemm.depth) + (lane_index() % 4 * 8);
    if constexpr (kKind != GemmKind::kGateUp) {
      await_inputs();
      release_next_kernel();
    }

    const float scale = kKind == GemmKind::kGateUp ? gemm.routing_weights[row] : gemm.scale;
    float sums[L::kStrips][4] = {};
    Inputs inputs;
    load_inputs(token + first, end - first, inputs);
    SharedAddress patch = first_patch;
#pragma unroll 1
    for (int column = first; column < end; column += stride) {
      Inputs next;
      load_inputs(token + column + stride, end - column - stride, next);
      await_all_but(ring.stages - 1);
      __syncwarp();
      multiply_patch<L, Decoder>(patch, inputs, sums);
      __syncwarp();
      fetcher.fetch(patch, end);
      patch += L::P::kBytes;
      patch = patch == first_patch + ring_bytes ? first_patch : patch;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        inputs[step] = next[step];
      }
    }
    write_sums<kKind, L>(gemm, sums, ring_bytes, tile.count, row, scale, factors);

    index += gridDim.y;
    if (kKind != GemmKind::kLinear && index < tiles) {
      tile = token_tile<kKind>(gemm, index, kThinTokens);
      __syncthreads();
    }
  }
}

template <GemmKind kKind, typename Decoder, int kLines>
void run(Queue& queue, const Gemm& gemm, int tiles, const Streaming& streaming) {
  using L = Lines<kKind, Decoder, kLines>;
  constexpr int kMostPatches = 98 * 1024 / L::P::kBytes;  // that fit the least shared memory that an Ampere card has
  const dim3 grid(ceil_div(gemm.features, L::kFeatures), tiles, gemm.splits);
  const int patches = ceil_div(ceil_div(gemm.depth, kDepth), gemm.splits);
  const int wanted = ceil_div(streaming.warps * queue.multiprocessors(), std::max(grid.x * grid.y * grid.z, 1U));
  const int each = ceil_div(patches, std::min({wanted, kMaxWarps, kMostPatches}));
  const int warps = ceil_div(patches, each);
  const Ring ring{std::min({each, streaming.stages, kMaxStages, kMostPatches / warps}), patches * kDepth,
                  streaming.paced};
  launch<gemm_kernel<kKind, Decoder, kLines>>(
      queue, {grid, warps * 32, (std::size_t{L::P::kBytes} * ring.stages * warps) + kSharedSlack}, gemm, ring);
}

}  // namespace

void gemm_stream(Queue& queue, const Gemm& gemm, int tiles, bool tall, const Streaming& streaming) {
  with_decoder(gemm.weights[0].packed.format.encoding, [&]<typename Decoder>(Decoder) {
    with_kind(gemm.kind, [&](auto kind) {
      constexpr int kLines = kind.value == GemmKind::kLinear ? 16 : 32;
      return tall ? run<kind.value, Decoder, 2 * kLines>(queue, gemm, tiles, streaming)
                  : run<kind.value, Decoder, kLines>(queue, gemm, tiles, streaming);
    });
  });
}

}  // namespace moebius::cuda
