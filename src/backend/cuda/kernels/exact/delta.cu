// Exact mode's delta rule. A block holds one head's matrix in registers, and takes it through a decode row or through a
// chunk's rows one at a time.
#include "backend/cuda/kernels/delta/head.cuh"
#include "backend/cuda/kernels/exact/mixers.h"

namespace moebius::cuda::delta {
namespace {

struct Token {
  float vectors[kGate][kDeltaHeadSize];
  float outputs[kDeltaHeadSize];
  float beta;
  float decay;
};

// The sums of the lane's two rows.
__device__ float2 product_of(const Floats (&matrix)[kSquares], const float* vector) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 8 * kSquares; ++i) {
    sums[i / 2 % 2] += matrix[i / 8].at[i % 8] * vector[(i / 8 * 16) + square_column(i % 8)];
  }
  return {reduce_lanes<4>(sums[0], Sum{}), reduce_lanes<4>(sums[1], Sum{})};
}

// For a warp's sixteen rows of the matrix.
__device__ void take_token(Floats (&matrix)[kSquares], Token& token) {
  const int first = warp_index() * 16;
  const float2 recalled = product_of(matrix, token.vectors[kKey]);
  const float corrections[2] = {
      token.beta * fmaf(-token.decay, recalled.x, token.vectors[kValue][first + square_row(0)]),
      token.beta * fmaf(-token.decay, recalled.y, token.vectors[kValue][first + square_row(2)])};
#pragma unroll
  for (int i = 0; i < 8 * kSquares; ++i) {
    float& entry = matrix[i / 8].at[i % 8];
    entry = fmaf(corrections[i / 2 % 2], token.vectors[kKey][(i / 8 * 16) + square_column(i % 8)], entry * token.decay);
  }
  if (const float2 answers = product_of(matrix, token.vectors[kQuery]); lane_index() % 4 == 0) {
    token.outputs[first + square_row(0)] = answers.x;
    token.outputs[first + square_row(2)] = answers.y;
  }
}

// The grid is [value head][decode row, and then chunk].
__global__ __launch_bounds__(kSquares * 32, 2) void in_order_kernel(const __grid_constant__ DeltaRule rule) {
  __shared__ __align__(16) Token token;
  release_next_kernel();
  const Batch& batch = rule.batch;
  const int head = blockIdx.x;
  const int request = blockIdx.y;
  const Chunk chunk = request < batch.decode_rows ? Chunk{request, batch.positions[request] == kPadding ? 0 : 1}
                                                  : batch.chunks[request - batch.decode_rows];
  if (chunk.rows == 0) {
    await_inputs();
    return;
  }

  // Half a warp takes each convolution, and the third warp all else. Halves with nothing to do repeat their neighbour.
  const int warp = warp_index();
  const int vector = lane_index() % kVectors;
  const int part = warp == 0 ? lane_index() / kVectors : (warp == 1 ? kValue : kGate);
  const bool repeats = warp > 0 && lane_index() >= kVectors;
  const State* read = read_state(rule, chunk.first_row, head);
  const Convolution convolution(rule, min(part, int{kValue}), head, vector);
  const Strengths strengths(rule, head);
  uint4 inputs[kDeltaTaps] = {};
  Floats matrix[kSquares];
  if (read != nullptr) {
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      inputs[i] = read->inputs[min(part, int{kValue})][i][vector];
    }
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
      matrix[column] = read->matrix.load(warp, column);
    }
  }
  const int end = chunk.first_row + chunk.rows;
  const auto input_of = [&](int row) {
    return warp <= 2 ? load_vector(row_of(projected(rule, part, head), min(row, end - 1), rule.stride), vector)
                     : uint4{};
  };
  await_inputs();

  uint4 next = input_of(chunk.first_row);
#pragma unroll 1
  for (int row = chunk.first_row; row < end; ++row) {
    const int written = batch.written_states[row];
    inputs[kPastInputs] = next;
    next = input_of(row + 1);
    if (part < kGate) {
      const Floats convolved = normed(rule, part,
                                      convolution.apply({Floats::of(inputs[0]), Floats::of(inputs[1]),
                                                         Floats::of(inputs[2]), Floats::of(inputs[3])}));
      if (!repeats) {
        convolved.store(token.vectors[part], vector);
      }
#pragma unroll
      for (int i = 0; i < kPastInputs; ++i) {
        inputs[i] = inputs[i + 1];
      }
    } else if (threadIdx.x == 3 * 32) {
      const Strengths::OfToken own = strengths.at(rule, row, head);
      prefetch_line(row_of(rule.buffers.projected, min(row + 2, end - 1), rule.stride) + rule.beta_column + head);
      token.beta = own.beta;
      token.decay = exp2f(own.log2_decay);
    }
    __syncthreads();

    take_token(matrix, token);
    if (written >= 0) {
      State* state = state_of(rule, written, head);
#pragma unroll
      for (int column = 0; column < kSquares; ++column) {
        state->matrix.store(warp, column, matrix[column]);
      }
#pragma unroll
      for (int i = 0; i < kPastInputs; ++i) {
        if (part < kGate && !repeats) {
          state->inputs[part][i][vector] = inputs[i];
        }
      }
    }
    __syncthreads();

    if (warp == 2) {
      const Floats output = Floats::load(token.outputs, vector);
      const float squares = reduce_lanes<kVectors>(output.sum_of_squares(), Sum{});
      if (!repeats) {
        store_vector(
            row_of(outputs_of(rule, head), row, rule.value_heads * kDeltaHeadSize), vector,
            gated_norm(rule.norm, output, squares, load_vector(rule.norm.weight, vector), inputs[kPastInputs]));
      }
    }
  }
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda::exact {

void apply_delta_rule(Queue& queue, const DeltaRule& rule) {
  const dim3 grid(rule.value_heads, rule.batch.decode_rows + rule.batch.chunk_count);
  launch<delta::in_order_kernel>(queue, {grid, delta::kSquares * 32}, rule);
}

}  // namespace moebius::cuda::exact
