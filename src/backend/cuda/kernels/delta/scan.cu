// The delta rule's outputs and states, for one head of a chunk or of a segment. Outputs go through shared memory to be
// normed, a tile late, so that a tile takes one barrier.
#include "backend/cuda/kernels/delta/scan.cuh"

namespace moebius::cuda::delta {
namespace {

using TileOutputs = float[kPageTokens][kDeltaHeadSize + 4];  // the gap spreads a square over the banks
constexpr int kOutputsOffset = kScanStages * kScanStageBytes;

__device__ TileOutputs& outputs_of_tile(int tile) {
  return shared_pointer<TileOutputs>(shared_base() + kOutputsOffset)[tile & 1];
}

// A thread reads only the gates that it copied, so their stage may be refilled next.
__device__ void finish_tile(const DeltaRule& rule, const TiledChunk& chunk, int head, int tile, SharedAddress stage,
                            const uint4 (&norm_weights)[2]) {
  const float* line = outputs_of_tile(tile)[copied_token()];
  const Floats halves[2] = {Floats::load(line, copied_vector(0)), Floats::load(line, copied_vector(1))};
  const float squares = reduce_lanes<8>(halves[0].sum_of_squares() + halves[1].sum_of_squares(), Sum{});
  const int row = chunk.row_at(tile, copied_token());
  if (chunk.has(row)) {
    Bf16* target = row_of(outputs_of(rule, head), row, rule.value_heads * kDeltaHeadSize);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 gates = *shared_pointer<uint4>(stage + (kGate * kPartBytes) +
                                                 tile_offset<kPageTokens>(copied_token(), copied_vector(half)));
      store_vector(target, copied_vector(half),
                   gated_norm(rule.norm, halves[half], squares, norm_weights[half], gates));
    }
  }
}

// Gives the state that a row writes its convolutions' inputs, some of which may come from that very state.
__device__ void keep_inputs(const DeltaRule& rule, const TiledChunk& chunk, int head, int row) {
  const int part = threadIdx.x / kVectors;
  const int vector = threadIdx.x % kVectors;
  if (part >= kGate) {
    return;
  }
  const State* read = read_state(rule, chunk.first_row, head);
  uint4 inputs[kPastInputs] = {};
#pragma unroll
  for (int i = 0; i < kPastInputs; ++i) {
    if (const int source = row + 1 - kPastInputs + i; source >= chunk.first_row) {
      inputs[i] = load_vector(row_of(projected(rule, part, head), source, rule.stride), vector);
    } else if (read != nullptr) {
      inputs[i] = read->inputs[part][source - chunk.first_row + kPastInputs][vector];
    }
  }
  State* written = state_of(rule, rule.batch.written_states[row], head);
#pragma unroll
  for (int i = 0; i < kPastInputs; ++i) {
    written->inputs[part][i][vector] = inputs[i];
  }
}

// Segments come first in the grid, because no whole chunk is longer than the longest of them.
__global__ __launch_bounds__(kScanThreads,
                             kDeltaBlocksPerMultiprocessor) void scan_kernel(const __grid_constant__ DeltaRule rule,
                                                                             const __grid_constant__ DeltaCuts cuts) {
  release_next_kernel();
  const int index = blockIdx.x / rule.value_heads;
  const int head = blockIdx.x % rule.value_heads;
  const bool is_segment = index < cuts.count;
  const TiledChunk chunk(rule.batch, is_segment ? cuts.segments[index].chunk : index - cuts.count);
  const Range tiles =
      is_segment ? Range{cuts.segments[index].first_tile, cuts.segments[index].tiles} : Range{0, chunk.tiles()};
  const State* read = read_state(rule, chunk.first_row, head);
  const uint4 norm_weights[2] = {load_vector(rule.norm.weight, copied_vector(0)),
                                 load_vector(rule.norm.weight, copied_vector(1))};
  await_inputs();
  if (tiles.count == 0 || tiles.count > cuts.most_tiles) {
    return;
  }

  Scanner<true> scanner(rule, chunk, head, tiles);
  if (is_segment || read != nullptr) {
    const Squares& start = is_segment ? summary_of(rule, index, head)->state : read->matrix;
    scanner.for_each_square([&](int row, int column, Floats& square) { square = start.load(row, column); });
  }
  for (int tile = tiles.first;; ++tile) {
    scanner.await_tile();
    if (tile > tiles.first) {
      finish_tile(rule, chunk, head, tile - 1, scanner.stage_of(tile - 1), norm_weights);
    }
    if (tile == tiles.end()) {
      break;
    }
    WarpSquares outputs;
    const int written_state = scanner.advance(tile, outputs);
#pragma unroll
    for (int i = 0; i < kWarpSquares * 8; ++i) {
      const int channel = (((warp_index() * kWarpSquares) + (i / 8)) * 16) + square_row(i % 8);
      outputs_of_tile(tile)[square_column(i % 8)][channel] = outputs[i / 8].at[i % 8];
    }
    if (written_state >= 0) {
      Squares& written = state_of(rule, written_state, head)->matrix;
      scanner.for_each_square([&](int row, int column, const Floats& square) { written.store(row, column, square); });
      if (const int row = chunk.row_at(tile, kPageTokens - 1); row < chunk.last_row()) {
        keep_inputs(rule, chunk, head, row);
      }
    }
  }
  // Only the first tile's snapshot needs the inputs that this may overwrite.
  if (tiles.first == 0) {
    keep_inputs(rule, chunk, head, chunk.last_row());
  }
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda {

void scan_delta_tiles(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts) {
  using namespace delta;
  const dim3 grid((cuts.count + rule.batch.chunk_count) * rule.value_heads);
  launch<scan_kernel>(queue, {grid, kScanThreads, kOutputsOffset + (2 * sizeof(TileOutputs)) + kSharedSlack}, rule,
                      cuts);
}

}  // namespace moebius::cuda
