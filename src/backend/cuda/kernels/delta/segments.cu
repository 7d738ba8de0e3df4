// Finds the state that each segment of a cut chunk starts from. Neither kernel releases the next one early, whose few
// blocks would crowd onto the first multiprocessors to be free.
#include "backend/cuda/kernels/delta/scan.cuh"

namespace moebius::cuda::delta {
namespace {

__device__ std::uint32_t transposed(std::uint32_t matrix) {
  std::uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

__device__ uint4 as_right_operand(uint4 left) {
  return {transposed(left.x), transposed(left.y), transposed(left.z), transposed(left.w)};
}

// The sum is what a segment makes of zeros, and the map what it makes of the identity if its values are zeros.
__global__ __launch_bounds__(kScanThreads, kDeltaBlocksPerMultiprocessor) void summarise_kernel(
    const __grid_constant__ DeltaRule rule, const __grid_constant__ DeltaCuts cuts) {
  const int head = blockIdx.x / 2;
  const bool is_map = blockIdx.x % 2 == 1;
  const DeltaSegment& segment = cuts.segments[blockIdx.y];
  const TiledChunk chunk(rule.batch, segment.chunk);
  const Range tiles{segment.first_tile, segment.tiles};
  await_inputs();
  if (segment.last) {
    return;
  }

  Scanner<false> scanner(rule, chunk, head, tiles, !is_map);
  scanner.for_each_square([&](int row, int column, Floats& square) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      square.at[i] = is_map && row == column && square_row(i) == square_column(i) ? 1.0F : 0.0F;
    }
  });
  for (int tile = tiles.first; tile < tiles.end(); ++tile) {
    scanner.await_tile();
    WarpSquares unused;
    scanner.advance(tile, unused);
  }
  Summary& summary = *summary_of(rule, blockIdx.y, head);
  scanner.for_each_square([&](int row, int column, const Floats& square) {
    if (is_map) {
      const SplitSquare split = SplitSquare::of(square);
      summary.map[row][column][0][lane_index()] = as_right_operand(split.high);
      summary.map[row][column][1][lane_index()] = as_right_operand(split.low);
    } else {
      summary.state.store(row, column, square);
    }
  });
}

// Rows of S' do not mix. A block takes one row of squares through a chunk's segments, and a warp one square of it.
__global__ __launch_bounds__(kSquares * 32, 2) void chain_kernel(const __grid_constant__ DeltaRule rule,
                                                                 const __grid_constant__ DeltaCuts cuts) {
  __shared__ uint4 shared_rows[2][kSquares][2][32];
  const int row = blockIdx.x % kSquares;
  const int head = blockIdx.x / kSquares;
  const int column = warp_index();
  const int lane = lane_index();
  int segment = blockIdx.y;
  await_inputs();
  if (cuts.segments[segment].first_tile > 0) {
    return;
  }

  SplitSquare map[kSquares];
  const auto fetch_map = [&](int of_segment, int i) {
    const auto& halves = summary_of(rule, of_segment, head)->map[i][column];
    map[i] = {halves[0][lane], halves[1][lane]};
  };
#pragma unroll
  for (int i = 0; i < kSquares; ++i) {
    fetch_map(segment, i);
  }
  const State* read = read_state(rule, rule.batch.chunks[cuts.segments[segment].chunk].first_row, head);
  Floats square = read != nullptr ? read->matrix.load(row, column) : Floats{};
  for (; !cuts.segments[segment].last; ++segment) {
    Squares& state = summary_of(rule, segment, head)->state;
    const Floats sum = state.load(row, column);
    state.store(row, column, square);
    auto& squares = shared_rows[segment & 1];
    const SplitSquare split = SplitSquare::of(square);
    squares[column][0][lane] = split.high;
    squares[column][1][lane] = split.low;
    __syncthreads();

    square = {};
    Floats remainder;
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      multiply(square, squares[i][0][lane], map[i].high);
      multiply(remainder, squares[i][0][lane], map[i].low);
      multiply(remainder, squares[i][1][lane], map[i].high);
      fetch_map(segment + 1, i);  // the last segment's is garbage, and unused
    }
    square.add(remainder);
    square.add(sum);
  }
  summary_of(rule, segment, head)->state.store(row, column, square);
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda {

void summarise_delta_segments(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts) {
  using namespace delta;
  const dim3 grid(2 * rule.value_heads, cuts.count);
  launch<summarise_kernel>(queue, {grid, kScanThreads, (kScanStages * kScanStageBytes) + kSharedSlack}, rule, cuts);
}

void chain_delta_segments(Queue& queue, const DeltaRule& rule, const DeltaCuts& cuts) {
  using namespace delta;
  launch<chain_kernel>(queue, {dim3(kSquares * rule.value_heads, cuts.count), kSquares * 32}, rule, cuts);
}

}  // namespace moebius::cuda
