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
constexpr int kStages = 2;  // more only leave room for fewer warps
constexpr int kMaxWarps = 16;

// A block's weights are kLines rows, which in gate-up are a strip of gate and one of up.
template <GemmKind kKind_, typename Decoder_, int kLines_, int kTokens_>
struct Block {
  using Decoder = Decoder_;
  static constexpr GemmKind kKind = kKind_;
  static constexpr int kLines = kLines_;
  static constexpr int kTokens = kTokens_;

  using P = Panel<Decoder, kLines, kDepth>;
  static constexpr bool kGated = kKind == GemmKind::kGateUp;
  static constexpr int kFeatures = kGated ? kLines / 2 : kLines;
  static constexpr int kStrips = kLines / kStrip;
  static constexpr int kTokenBlocks = kTokens / 8;  // eights of tokens, which is what a product takes
  static constexpr int kSumStride = kLines + 4;     // of a warp's sums, [token][line], which reuse its ring
  static constexpr int kRingBytes = std::max(kStages * P::kBytes, kTokens * kSumStride * 4);

  using Inputs = uint4[kTokenBlocks][kSteps];
  using Sums = float[kTokenBlocks][kStrips][4];

  __device__ static StackedRow row_of_line(const Gemm& gemm, int line) {
    const int first = blockIdx.x * kFeatures;
    const StackedRow at = kKind == GemmKind::kLinear ? find_feature(gemm, first) : StackedRow{line / kFeatures, first};
    return {at.matrix, at.row + (line % kFeatures)};
  }

  // A row's 32 columns of FP8 are two pieces, which are read together and so must use different banks.
  __device__ static SharedAddress swizzled(SharedAddress codes, int piece) {
    return sizeof(typename Decoder::Octet) == 8 ? codes ^ (piece % 2 * 64) : codes;
  }
};

// A lane's part in fetching every so many patches, from some column on: one line's codes, and one copy of scales.
template <typename B>
class Fetcher {
  using P = typename B::P;
  using Decoder = typename B::Decoder;
  static constexpr int kStripCopies = kSteps * P::kScaleCopies;
  static_assert(B::kStrips * kStripCopies <= 32);

 public:
  __device__ Fetcher(const Gemm& gemm, int expert, int column, int stride)
      : like_(gemm.weights[0].packed), column_(column), stride_(stride) {
    const auto source = [&](int line) {
      const StackedRow at = B::row_of_line(gemm, line % B::kLines);
      return StripSource<Decoder>(gemm.weights[at.matrix], expert, at.row);
    };
    codes_ = source(lane_index()).codes(like_, lane_index() % kStrip, (column / P::kPieceColumns) + first_piece());
    scales_ = source(scale_strip() * kStrip).scales(like_, column + (scale_step() * kBand)) + scale_byte();
  }

  // Commits a group of copies, which is empty from `end` on. Columns past `end` are zeros.
  __device__ void fetch(SharedAddress patch, int end) {
    const int piece_stride = B::kKind == GemmKind::kDown ? like_.codes.run_stride : kBand * kPieceBytes;
    if (const int columns = end - column_; columns > 0) {
      if (scale_strip() < B::kStrips) {
        copy_scales<Decoder>(patch + P::scales(scale_strip(), scale_step()) + scale_byte(), scales_,
                             scale_step() * kBand < columns);
      }
#pragma unroll
      for (int piece = 0; piece < P::kPieces; piece += 32 / B::kLines) {
        const SharedAddress target =
            B::swizzled(P::codes(lane_index() % B::kLines, first_piece()), first_piece() + (piece % 2));
        copy_async_once(patch + target + P::codes(0, piece), row_of(codes_, piece, piece_stride),
                        (first_piece() + piece) * P::kPieceColumns / kBand * kBand < columns);
      }
      scales_ = row_of(scales_, runs_in(like_, stride_), like_.scales.run_stride);
      codes_ = row_of(codes_, stride_ / P::kPieceColumns, piece_stride);
      column_ += stride_;
    }
    commit_copies();
  }

 private:
  __device__ static int first_piece() { return lane_index() / B::kLines; }
  __device__ static int scale_strip() { return lane_index() / kStripCopies; }
  __device__ static int scale_step() { return lane_index() % kStripCopies / P::kScaleCopies; }
  __device__ static int scale_byte() { return lane_index() % P::kScaleCopies * 16; }

  const Packed& like_;
  int column_;
  unsigned stride_;
  const std::byte* codes_;
  const std::byte* scales_;
};

// A product does not mind the order of its terms, so a lane takes a whole octet of a row, and the same eight columns
// of its tokens.
template <typename B>
__device__ void multiply_patch(SharedAddress patch, const typename B::Inputs& inputs, typename B::Sums& sums) {
  using P = typename B::P;
  using Decoder = typename B::Decoder;
  using Octet = typename Decoder::Octet;
  const int row = lane_index() / 4;
  const int byte = lane_index() % 4 * sizeof(Octet);
  const SharedAddress mine =
      patch + B::swizzled(P::codes(row, byte / kPieceBytes), byte / kPieceBytes) + (byte % kPieceBytes);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int strip = 0; strip < B::kStrips; ++strip) {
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
#pragma unroll
      for (int block = 0; block < B::kTokenBlocks; ++block) {
        multiply_step<Decoder::kLeavesFactor>(sums[block][strip], fragments_of(pairs, factors), inputs[block][step]);
      }
    }
  }
}

template <typename B>
__device__ void load_inputs(const Bf16* const (&tokens)[B::kTokenBlocks], int column, int end,
                            typename B::Inputs& inputs) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int block = 0; block < B::kTokenBlocks; ++block) {
      inputs[block][step] = step * kBand < end - column ? load_vector(tokens[block] + column, step * 4) : uint4{};
    }
  }
}

// Adds up the warps' sums, and writes them. Lane 4 * t brings token t's row, and its scale, where those of a linear do
// not simply follow from the tile. Each lane brings the last factor of its line.
template <typename B>
__device__ void write_sums(const Gemm& gemm, const typename B::Sums& sums, const TokenTile& tile, int row, float scale,
                           float factor) {
  constexpr bool kLinear = B::kKind == GemmKind::kLinear;
  const int lane = lane_index();
  const int warps = blockDim.x / 32;
  float* own = shared_pointer<float>(shared_base() + (warp_index() * B::kRingBytes)) + (lane % 4 * 2 * B::kSumStride) +
               (lane / 4);
#pragma unroll
  for (int block = 0; block < B::kTokenBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < B::kStrips * 4; ++i) {
      own[(((block * 8) + (i % 2)) * B::kSumStride) + (i / 2 * 8)] = sums[block][i / 4][i % 4];
    }
  }
  __syncthreads();
  for (int token = warp_index(); token < tile.count; token += warps) {
    float total = 0.0F;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      total +=
          shared_pointer<float>(shared_base() + (warp * B::kRingBytes))[(token * B::kSumStride) + (lane % B::kLines)];
    }
    total *= factor;
    if constexpr (B::kGated) {
      float up = __shfl_down_sync(kAllLanes, total, kStrip);
      if (!gemm.gating.is_plain()) {
        const GateAdjuster adjuster(gemm, tile.expert);
        adjuster.adjust(total, up, adjuster.biases((blockIdx.x * B::kFeatures) + (lane % kStrip)));
      }
      total = swiglu(total, up);
    }
    total *= B::kGated ? __shfl_sync(kAllLanes, scale, token * 4) : scale;
    const int token_row = kLinear ? tile.first + token : __shfl_sync(kAllLanes, row, token * 4);
    const int feature = (blockIdx.x * B::kFeatures) + lane;
    const std::int64_t place =
        (static_cast<std::int64_t>((token_row * gemm.splits) + blockIdx.z) * gemm.output_stride) + feature;
    if (lane >= B::kFeatures || feature >= gemm.features) {
      continue;
    }
    if (kLinear && gemm.float_outputs != nullptr) {
      gemm.float_outputs[place] = total;
    } else {
      reinterpret_cast<__nv_bfloat16*>(gemm.outputs)[place] = __float2bfloat16(total);
    }
  }
}

template <typename B>
__device__ void multiply_tile(const Gemm& gemm, const TokenTile& tile, int split_depth) {
  constexpr GemmKind kKind = B::kKind;
  constexpr bool kLooksAhead = B::kTokenBlocks == 1;  // for which there are registers to spare
  const SharedAddress ring = shared_base() + (warp_index() * B::kRingBytes);
  const int stride = blockDim.x / 32 * kDepth;
  const int first = (blockIdx.z * split_depth) + (warp_index() * kDepth);
  const int end = min(static_cast<int>(blockIdx.z + 1) * split_depth, gemm.depth);
  const auto row_of_block = [&](int block) {
    return output_row<kKind>(gemm, tile, min((block * 8) + (lane_index() / 4), tile.count - 1));
  };

  const int row = row_of_block(0);
  Fetcher<B> fetcher(gemm, tile.expert, first, stride);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    if constexpr (kKind == GemmKind::kLinear) {  // so as not to hold up the few loads of a kernel that is still running
      await_copies<0>();
    }
    fetcher.fetch(ring + (stage * B::P::kBytes), end);
  }
  const StackedRow at = B::row_of_line(gemm, lane_index() % B::kLines);
  const float factor = last_factor<typename B::Decoder>(gemm.weights[at.matrix], tile.expert, at.row);
  const Bf16* tokens[B::kTokenBlocks];
#pragma unroll
  for (int block = 0; block < B::kTokenBlocks; ++block) {
    tokens[block] = row_of(gemm.inputs, input_row<kKind>(gemm, block == 0 ? row : row_of_block(block)), gemm.depth) +
                    (lane_index() % 4 * 8);
  }
  if constexpr (!B::kGated) {
    await_tokens<kKind>(gemm);
  } else {
    GateAdjuster(gemm, tile.expert).prefetch((blockIdx.x * B::kFeatures) + (lane_index() % kStrip));
  }

  const float scale = B::kGated ? gemm.routing_weights[row] : gemm.scale;
  typename B::Sums sums = {};
  typename B::Inputs inputs;
  if constexpr (kLooksAhead) {
    load_inputs<B>(tokens, first, end, inputs);
  }
  SharedAddress patch = ring;
#pragma unroll 1
  for (int column = first; column < end; column += stride) {
    typename B::Inputs next;
    load_inputs<B>(tokens, kLooksAhead ? column + stride : column, end, next);
    await_copies<kStages - 1>();
    __syncwarp();
    multiply_patch<B>(patch, kLooksAhead ? inputs : next, sums);
    __syncwarp();
    fetcher.fetch(patch, end);
    patch = patch == ring + ((kStages - 1) * B::P::kBytes) ? ring : patch + B::P::kBytes;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      inputs[0][step] = next[0][step];
    }
  }
  write_sums<B>(gemm, sums, tile, row, scale, factor);
}

template <typename B>
__global__ __maxnreg__(B::kTokenBlocks > 1 ? 128 : 96) void gemm_kernel(const __grid_constant__ Gemm gemm,
                                                                        int split_depth) {
  // The groups come from the kernel before gate-up, and are complete when gate-up releases down.
  if constexpr (B::kGated) {
    await_inputs();
    release_next_kernel();
  }
  TokenTile tile = token_tile<B::kKind>(gemm, blockIdx.y, B::kTokens);
  if constexpr (B::kKind == GemmKind::kLinear) {
    multiply_tile<B>(gemm, tile, split_depth);
    keep_order<B::kKind>(gemm);
  } else {
    const int tiles = gemm.groups.totals->tiles;
    keep_count<B::kKind>(gemm);
    if (tiles == 0) {
      await_inputs();
    }
    for (int index = blockIdx.y; index < tiles;) {
      multiply_tile<B>(gemm, tile, split_depth);
      index += gridDim.y;
      if (index < tiles) {
        tile = token_tile<B::kKind>(gemm, index, B::kTokens);
        __syncthreads();
      }
    }
  }
}

template <typename B>
void run(Queue& queue, const Gemm& gemm, int tiles) {
  constexpr int kMostWarps = std::min(int{kMaxWarps}, 98 * 1024 / B::kRingBytes);  // whose rings fit on any Ampere card
  const dim3 grid(ceil_div(gemm.features, B::kFeatures), tiles, gemm.splits);
  const int blocks = std::max<int>(grid.x * grid.y * grid.z, 1);
  // A few waves of blocks would leave the card half empty in the last, so there are either less than one or many.
  const int multiprocessors = queue.multiprocessors();
  const bool in_waves = B::kKind != GemmKind::kLinear && blocks > 8 * multiprocessors;
  const int in_all = multiprocessors * (in_waves ? (B::kGated ? 40 : 16) : 10);
  const int patches = ceil_div(ceil_div(gemm.depth, kDepth), gemm.splits);
  const int warps = ceil_div(patches, ceil_div(patches, std::min(ceil_div(in_all, blocks), int{kMostWarps})));
  launch<gemm_kernel<B>>(queue, {grid, warps * 32, (std::size_t{B::kRingBytes} * warps) + kSharedSlack}, gemm,
                         patches * kDepth);
}

}  // namespace

void gemm_stream(Queue& queue, const Gemm& gemm, int tile_tokens, bool tall, int tiles) {
  with_decoder(gemm.weights[0].packed.format.encoding, [&]<typename Decoder>(Decoder) {
    using enum GemmKind;
    if (gemm.kind == kGateUp) {
      run<Block<kGateUp, Decoder, 32, kThinTokens>>(queue, gemm, tiles);
    } else if (gemm.kind == kDown) {
      run<Block<kDown, Decoder, 32, kThinTokens>>(queue, gemm, tiles);
    } else if (!tall) {
      run<Block<kLinear, Decoder, 16, kThinTokens>>(queue, gemm, tiles);
    } else if (tile_tokens == kThinTokens) {
      run<Block<kLinear, Decoder, 32, kThinTokens>>(queue, gemm, tiles);
    } else {
      run<Block<kLinear, Decoder, 32, 2 * kThinTokens>>(queue, gemm, tiles);
    }
  });
}

}  // namespace moebius::cuda
