// The delta rule for one token. A block holds one head's matrix in registers, and asks for it while the projection
// still runs, so that all that remains after the wait is a little arithmetic and the stores. The norm needs the whole
// head, and meeting other blocks for it would take longer than those stores do.
#include "backend/cuda/kernels/delta/head.cuh"

namespace moebius::cuda::delta {
namespace {

// Adds a lane's share of a square's products with a vector to the sums of its two rows.
__device__ void add_products(const Floats& square, const float* vector, float (&sums)[2]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sums[i / 2 % 2] += square.at[i] * vector[square_column(i)];
  }
}

__global__ __launch_bounds__(kSquares * 32, 2) void decode_kernel(const __grid_constant__ DeltaRule rule) {
  __shared__ __align__(16) float vectors[kGate][kDeltaHeadSize];
  __shared__ __align__(16) float outputs[kDeltaHeadSize];
  __shared__ float beta;
  __shared__ float decay;
  release_next_kernel();
  const int row = blockIdx.x / rule.value_heads;
  const int head = blockIdx.x % rule.value_heads;
  const int written_state = rule.batch.written_states[row];
  const State* read = read_state(rule, row, head);
  State* written = state_of(rule, written_state, head);

  // Half a warp takes each convolution, and the third warp all else. Halves with nothing to do repeat their neighbour.
  const int warp = warp_index();
  const int vector = lane_index() % kVectors;
  const int part = warp == 0 ? lane_index() / kVectors : (warp == 1 ? kValue : kGate);
  const bool repeats = warp > 0 && lane_index() >= kVectors;
  Convolution convolution;
  Strengths strengths;
  uint4 inputs[kDeltaTaps] = {};
  uint4 norm_weights{};
  if (part < kGate) {
    convolution = Convolution(rule, part, head, vector);
    if (read != nullptr) {
#pragma unroll
      for (int i = 0; i < kPastInputs; ++i) {
        inputs[i] = read->inputs[part][i][vector];
      }
    }
  }
  Floats matrix[kSquares];
  if (read != nullptr) {
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
      matrix[column] = read->matrix.load(warp, column);
    }
  }
  if (warp == 2) {
    norm_weights = load_vector(rule.norm.weight, vector);
    strengths = Strengths(rule, head);
  }
  const Bf16* input = row_of(projected(rule, part, head), row, rule.stride);
  await_inputs();
  if (written_state < 0) {  // padding
    return;
  }

  if (warp <= 2) {
    inputs[kPastInputs] = load_vector(input, vector);
  }
  if (part < kGate) {
    const Floats convolved = normed(rule, part,
                                    convolution.apply({Floats::of(inputs[0]), Floats::of(inputs[1]),
                                                       Floats::of(inputs[2]), Floats::of(inputs[3])}));
    if (!repeats) {
      convolved.store(vectors[part], vector);
#pragma unroll
      for (int i = 0; i < kPastInputs; ++i) {
        written->inputs[part][i][vector] = inputs[i + 1];
      }
    }
  } else if (threadIdx.x == 2 * 32) {
    const Strengths::OfToken token = strengths.at(rule, row, head);
    beta = token.beta;
    decay = exp2f(token.log2_decay);
  }
  __syncthreads();

  float recalled[2] = {};
#pragma unroll
  for (int column = 0; column < kSquares; ++column) {
    add_products(matrix[column], vectors[kKey] + (column * 16), recalled);
  }
  float corrections[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float value = vectors[kValue][(warp * 16) + square_row(2 * i)];
    corrections[i] = beta * (value - (decay * reduce_lanes<4>(recalled[i], Sum{})));
  }
  float answers[2] = {};
#pragma unroll
  for (int column = 0; column < kSquares; ++column) {
    Floats square = scaled(matrix[column], decay);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      square.at[i] += corrections[i / 2 % 2] * vectors[kKey][(column * 16) + square_column(i)];
    }
    written->matrix.store(warp, column, square);
    add_products(square, vectors[kQuery] + (column * 16), answers);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (const float answer = reduce_lanes<4>(answers[i], Sum{}); lane_index() % 4 == 0) {
      outputs[(warp * 16) + square_row(2 * i)] = answer;
    }
  }
  __syncthreads();

  if (warp == 2) {
    const Floats output = Floats::load(outputs, vector);
    const float squares = reduce_lanes<kVectors>(output.sum_of_squares(), Sum{});
    if (!repeats) {
      store_vector(row_of(outputs_of(rule, head), row, rule.value_heads * kDeltaHeadSize), vector,
                   gated_norm(rule.norm, output, squares, norm_weights, inputs[kPastInputs]));
    }
  }
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda {

void decode_delta(Queue& queue, const DeltaRule& rule) {
  launch<delta::decode_kernel>(queue, {dim3(rule.batch.decode_rows * rule.value_heads), delta::kSquares * 32}, rule);
}

}  // namespace moebius::cuda
