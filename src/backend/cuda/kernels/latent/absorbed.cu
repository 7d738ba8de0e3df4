// Absorbed attention, for decode rows, chunks and chosen tokens alike.
//
// A unit's lines are its rows' heads. If they are more than a block takes, its neighbours in the grid take the rest,
// and find the same tokens in L2. A unit that spans stretches is merged by a second kernel.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/latent/absorbed.cuh"
#include "backend/cuda/kernels/latent/stretches.cuh"

namespace moebius::cuda::latent {
namespace {

constexpr int kOverheadSteps = 2;
constexpr int kMergeThreads = 256;
constexpr int kPartsAtOnce = 8;

struct Problem {
  Layer layer;
  Units units;
  AbsorbedBuffers buffers;
  int stages;

  __device__ int tokens_seen(int context) const {
    return layer.mixer.indexer.tokens > 0 ? min(context, layer.mixer.indexer.tokens) : context;
  }
  __device__ Range lines_of(Range rows) const {
    return {(rows.first - units.run.rows.first) * layer.mixer.query_heads, rows.count * layer.mixer.query_heads};
  }
  constexpr int unit_lines() const { return units.most_rows * layer.mixer.query_heads; }
  // A stretch has at most one unit's first part and one other.
  __device__ int first_partial(int stretch, bool is_first_part) const {
    return ((2 * stretch) + (is_first_part ? 1 : 0)) * unit_lines();
  }
};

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
  const int first_output = (is_whole ? lines.first : problem.first_partial(blockIdx.y, steps.first == 0)) + skipped;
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
  const Batch& batch = problem.layer.batch;
  const auto steps_of = [&](int unit) {
    return ceil_div(problem.tokens_seen(context_of(batch, problem.units.rows(batch, unit))), kStepTokens);
  };
  const Stretch<kOverheadSteps, decltype(steps_of)> stretch(problem.units.count(), steps_of);
  if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) {
    stretch.survey([&](int unit, Range stretches) {
      problem.buffers.splits[unit] = {problem.lines_of(problem.units.rows(batch, unit)), stretches};
    });
  }
  stretch.for_each([&](int unit, Range steps) { attend_piece<kBands, kFormat>(problem, unit, steps); });
  await_inputs();
}

// `lanes` neighbouring lanes share the parts of each vector of a unit's outputs.
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(const __grid_constant__ Problem problem, int lanes) {
  release_next_kernel();
  const AbsorbedBuffers& buffers = problem.buffers;
  const int thread = (blockIdx.x * kMergeThreads) + threadIdx.x;
  const int vector = thread / lanes % kLatentVectors;
  const int line = thread / lanes / kLatentVectors;
  await_inputs();
  for (int unit = blockIdx.y; unit < problem.units.count(); unit += gridDim.y) {
    const SplitUnit split = buffers.splits[unit];
    const int parts = split.stretches.count;
    if (parts < 2 || line >= split.lines.count) {
      continue;
    }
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
    for (int first = thread % lanes; first < parts; first += kPartsAtOnce * lanes) {
      uint4 outputs[kPartsAtOnce];
      float log_sums[kPartsAtOnce];
      float top = highest;
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const int part = first + (i * lanes);
        const int partial = problem.first_partial(split.stretches.first + part, part == 0) + line;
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
    if (thread % lanes == 0) {
      Floats output;
      output.add(total, __frcp_rn(sum));
      store_vector(row_of(buffers.attended, split.lines.first + line, kLatentSize), vector, output.packed());
    }
  }
}

// Hopper's shared memory holds two narrow blocks or a wide one's longer ring. Other cards may have only 99 KiB.
template <int kBands, KvFormat kFormat>
void run(Queue& queue, Problem problem) {
  using Block = BlockAttention<kBands>;
  using Ring = TokenRing<Block::kWarps, kFormat>;
  constexpr int kHopperBlocks = kBands == 1 ? 2 : 1;
  constexpr int kHopperStages = kBands > 1 ? 4 : (kFormat == KvFormat::kFp8 ? 3 : 2);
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

  const int units = problem.units.count();
  const int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(stretches, units * kPartsAtOnce)), 16);
  const dim3 grid(ceil_div(problem.unit_lines() * kLatentVectors * lanes, kMergeThreads), std::min(units, stretches));
  launch<merge_kernel>(queue, {grid, kMergeThreads}, problem, lanes);
}

}  // namespace

void attend_absorbed(Queue& queue, const Layer& layer, const Run& rows, const AbsorbedBuffers& buffers) {
  constexpr int kWide = kMostBlockLines / 16;
  const bool share_tokens = rows.chunks.count > 0 && layer.mixer.indexer.tokens == 0;
  const int unit_rows = share_tokens ? std::max(kMostBlockLines / layer.mixer.query_heads, 1) : 1;
  const Problem problem{layer, {rows, unit_rows}, buffers, 0};
  const bool narrow = problem.unit_lines() <= 16;
  if (layer.kv.format == KvFormat::kFp8) {
    (narrow ? run<1, KvFormat::kFp8> : run<kWide, KvFormat::kFp8>)(queue, problem);
  } else {
    (narrow ? run<1, KvFormat::kBf16> : run<kWide, KvFormat::kBf16>)(queue, problem);
  }
}

}  // namespace moebius::cuda::latent
