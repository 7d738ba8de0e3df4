// Absorbed attention, for decode rows, chunks and chosen tokens alike: the portable kernel, which Hopper too uses for a
// few lines, and the merging of units that span stretches.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/latent/absorbed.cuh"
#include "backend/cuda/kernels/latent/problem.cuh"

namespace moebius::cuda::latent {
namespace {

constexpr int kOverheadSteps = 2;
constexpr int kMergeThreads = 256;
constexpr int kMergeBlocks = 4;  // on a multiprocessor
constexpr int kPartsAtOnce = 6;

template <int kBands, KvFormat kFormat>
__device__ void attend_piece(const Problem& problem, int unit, Range steps) {
  using Block = BlockAttention<kBands>;
  const Layer& layer = problem.layer;
  const Range rows = problem.units.rows(layer.batch, unit);
  const int context = context_of(layer.batch, rows);
  const int tokens = problem.tokens_seen(context);
  const std::int32_t* chosen = tokens < context ? row_of(layer.chosen_tokens, rows.first, tokens) : nullptr;
  TokenRing<Block::kWarps, kFormat> ring(layer, shared_base() + Block::kBytes, problem.stages, rows.first, chosen,
                                         tokens, steps);
  const Range lines = problem.lines_of(rows);
  const int skipped = blockIdx.x * Block::kLines;
  const bool is_whole = steps.count == ceil_div(tokens, kStepTokens);
  const int first_output =
      (is_whole ? lines.first : first_partial(blockIdx.y, steps.first == 0, problem.unit_lines())) + skipped;
  await_inputs();

  Block block(shared_base(), row_of(problem.buffers.queries, lines.first + skipped, kAbsorbedSize),
              min(lines.count - skipped, Block::kLines), layer.mixer.query_heads);
  const int last = tokens - rows.count - (steps.first * kStepTokens);
#pragma unroll 1
  for (int step = 0; step < steps.count; ++step) {
    block.attend(ring.next(step), layer.scale_log2, last - (step * kStepTokens));
  }
  block.write(row_of(is_whole ? problem.buffers.attended : problem.buffers.partials, first_output, kLatentSize),
              is_whole ? nullptr : problem.buffers.log_sums + first_output);
}

// All before absorb_queries has finished when this starts. So it may read the cache and the chosen tokens, and write
// the splits, without waiting.
template <int kBands, KvFormat kFormat>
__global__ __launch_bounds__(BlockAttention<kBands>::kWarps * 32,
                             kBands == 1 ? 2 : 1) void absorbed_kernel(const __grid_constant__ Problem problem) {
  release_next_kernel();
  const auto stretch = divide_work<kStepTokens, kOverheadSteps>(problem);
  stretch.for_each([&](int unit, Range steps) { attend_piece<kBands, kFormat>(problem, unit, steps); });
  await_inputs();
}

// One vector of one of its lines, whose parts are shared among `lanes` neighbouring lanes. For whole warps.
__device__ void merge_parts(const AbsorbedBuffers& buffers, const SplitUnit& split, int unit_lines, int line,
                            int vector, int lanes) {
  const int parts = split.stretches.count;
  const int lane = lane_index() & (lanes - 1);
  Floats total;
  float highest = -1e30F;
  float sum = 0.0F;
  const auto raise = [&](float top) {
    const float decay = fast_exp2(highest - top);
    Floats decayed;
    decayed.add(total, decay);
    total = decayed;
    sum *= decay;
    highest = top;
  };
  for (int first = lane; first < parts; first += kPartsAtOnce * lanes) {
    uint4 outputs[kPartsAtOnce];
    float log_sums[kPartsAtOnce];
    float top = highest;
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int part = first + (i * lanes);
      const int partial = first_partial(split.stretches.first + part, part == 0, unit_lines) + line;
      outputs[i] = part < parts ? load_vector(row_of(buffers.partials, partial, kLatentSize), vector) : uint4{};
      log_sums[i] = part < parts ? buffers.log_sums[partial] : -INFINITY;
      top = fmaxf(top, log_sums[i]);
    }
    raise(top);
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float weight = fast_exp2(log_sums[i] - top);
      total.add(Floats::of(outputs[i]), weight);
      sum += weight;
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
    raise(fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance)));
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
#pragma unroll
    for (float& value : total.at) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }
  if (lane == 0) {
    Floats output;
    output.add(total, __frcp_rn(sum));
    store_vector(row_of(buffers.attended, split.lines.first + line, kLatentSize), vector, output.packed());
  }
}

// A row of the grid takes a split.
__global__ __launch_bounds__(kMergeThreads, kMergeBlocks) void merge_kernel(const AbsorbedBuffers buffers,
                                                                            int unit_lines, int lanes) {
  release_next_kernel();
  await_inputs();
  const SplitUnit split = buffers.splits[blockIdx.y];
  const int vectors = split.stretches.count > 1 ? split.lines.count * kLatentVectors : 0;
  const int stride = gridDim.x * kMergeThreads / lanes;
  for (int index = ((blockIdx.x * kMergeThreads) + threadIdx.x) / lanes; index < vectors; index += stride) {
    merge_parts(buffers, split, unit_lines, index / kLatentVectors, index % kLatentVectors, lanes);
  }
}

// Hopper's shared memory holds two narrow blocks. Other cards may have only 99 KiB. Returns the number of stretches.
template <int kBands, KvFormat kFormat>
int run(Queue& queue, Problem problem) {
  using Block = BlockAttention<kBands>;
  using Ring = TokenRing<Block::kWarps, kFormat>;
  constexpr int kHopperBlocks = kBands == 1 ? 2 : 1;
  constexpr int kHopperStages = kFormat == KvFormat::kFp8 ? 3 : 2;
  constexpr int kOtherBytes = Block::kBytes + kSharedSlack;
  static_assert(kOtherBytes + Ring::bytes(2) <= 98 * 1024);
  static_assert((kOtherBytes + Ring::bytes(kHopperStages) + 2048) * kHopperBlocks <= 228 * 1024);
  static_assert(Block::kLines * kHopperBlocks <= kMostBlockLines);

  problem.stages = queue.hopper() ? kHopperStages : 2;
  const int groups = ceil_div(problem.unit_lines(), Block::kLines);
  const int stretches = std::max((queue.hopper() ? kHopperBlocks : 1) * queue.multiprocessors() / groups, 1);
  launch<absorbed_kernel<kBands, kFormat>>(
      queue, {dim3(groups, stretches), Block::kWarps * 32, std::size_t{1} * kOtherBytes + Ring::bytes(problem.stages)},
      problem);
  return stretches;
}

void merge(Queue& queue, const Problem& problem, int stretches) {
  const int units = problem.units.count();
  const int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(stretches, units * kPartsAtOnce)), 16);
  const int splits = std::min(units, stretches);
  const int blocks = std::min(ceil_div(problem.unit_lines() * kLatentVectors * lanes, kMergeThreads),
                              kMergeBlocks * queue.multiprocessors() / splits);
  launch<merge_kernel>(queue, {dim3(blocks, splits), kMergeThreads}, problem.buffers, problem.unit_lines(), lanes);
}

}  // namespace

void attend_absorbed(Queue& queue, const Layer& layer, const Run& rows, const AbsorbedBuffers& buffers) {
  constexpr int kWide = kMostBlockLines / 16;
  const bool share_tokens = rows.chunks.count > 0 && layer.mixer.indexer.tokens == 0;
  const int unit_rows = share_tokens ? std::max(kMostBlockLines / layer.mixer.query_heads, 1) : 1;
  const Problem problem{layer, {rows, unit_rows}, buffers, 0};
  const bool fp8 = layer.kv.format == KvFormat::kFp8;
  const auto narrow = fp8 ? run<1, KvFormat::kFp8> : run<1, KvFormat::kBf16>;
  const auto portable = fp8 ? run<kWide, KvFormat::kFp8> : run<kWide, KvFormat::kBf16>;
  const auto wide = queue.hopper() ? attend_with_wgmma : portable;
  merge(queue, problem, (problem.unit_lines() <= 16 ? narrow : wide)(queue, problem));
}

}  // namespace moebius::cuda::latent
