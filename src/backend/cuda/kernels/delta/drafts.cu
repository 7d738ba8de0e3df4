// The delta rule for decode rows that have drafts. A block holds one head's matrix in registers, as in decode.cu, and
// takes it through a request's rows. It stores the state after the first, which is no draft, and keeps the others'
// inputs. Committing takes that state through the drafts that were accepted, by the same arithmetic. Exact mode takes
// chunks through it too, so that every token meets that arithmetic.
#include "backend/cuda/kernels/delta/head.cuh"
#include "backend/cuda/kernels/drafts.h"
#include "backend/cuda/kernels/exact/mixers.h"

namespace moebius::cuda::delta {
namespace {

struct DraftInputs {
  uint4 projected[kGate][kVectors];
  Strengths::OfToken strengths;
};
static_assert(sizeof(DraftInputs) == kDeltaDraftBytes);

struct SharedToken {
  float vectors[kGate][kDeltaHeadSize];
  float outputs[kDeltaHeadSize];
  float beta;
  float decay;
};

// A warp's sixteen rows of the matrix.
struct HeldMatrix {
  Floats squares[kSquares];

  // With a vector: the sums of the lane's two rows.
  __device__ float2 times(const float* vector) const {
    float sums[2] = {};
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i / 2 % 2] += squares[column].at[i] * vector[(column * 16) + square_column(i)];
      }
    }
    return {reduce_lanes<4>(sums[0], Sum{}), reduce_lanes<4>(sums[1], Sum{})};
  }

  __device__ void learn(const SharedToken& token) {
    const float2 recalled = times(token.vectors[kKey]);
    const float* values = token.vectors[kValue] + (warp_index() * 16);
    const float corrections[2] = {token.beta * fmaf(-token.decay, recalled.x, values[square_row(0)]),
                                  token.beta * fmaf(-token.decay, recalled.y, values[square_row(2)])};
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& entry = squares[column].at[i];
        entry =
            fmaf(corrections[i / 2 % 2], token.vectors[kKey][(column * 16) + square_column(i)], entry * token.decay);
      }
    }
  }
};

// Of a decode row with its drafts, or, after those, of a chunk. None for padding and for a draft.
__device__ Range rows_of_request(const Batch& batch, int index) {
  if (index >= batch.decode_rows) {
    const Chunk chunk = batch.chunks[index - batch.decode_rows];
    return {chunk.first_row, chunk.rows};
  }
  int end = index + 1;
  while (is_draft(batch, end)) {
    ++end;
  }
  return {index, batch.positions[index] == kPadding || is_draft(batch, index) ? 0 : end - index};
}

template <bool kCommits>
__global__ __launch_bounds__(kSquares * 32) void drafts_kernel(const __grid_constant__ DeltaRule rule,
                                                               DraftInputs* all_drafts) {
  __shared__ __align__(16) SharedToken token;
  release_next_kernel();
  const Batch& batch = rule.batch;
  const int head = blockIdx.x % rule.value_heads;
  const Range rows = rows_of_request(batch, blockIdx.x / rule.value_heads);
  const int first_row = rows.first;
  const int begin = first_row + (kCommits ? 1 : 0);
  const int end = rows.end();
  if (begin >= end) {
    if (blockIdx.x == 0) {
      await_inputs();
    }
    return;
  }
  const State* read =
      kCommits ? state_of(rule, batch.written_states[first_row], head) : read_state(rule, first_row, head);

  // Half a warp takes each convolution, and the third warp all else. Halves with nothing to do repeat their neighbour.
  const int warp = warp_index();
  const int vector = lane_index() % kVectors;
  const int part = warp == 0 ? lane_index() / kVectors : (warp == 1 ? kValue : kGate);
  const bool repeats = warp > 0 && lane_index() >= kVectors;
  Convolution convolution;
  uint4 inputs[kDeltaTaps] = {};
  HeldMatrix matrix;
  if (part < kGate) {
    convolution = Convolution(rule, part, head, vector);
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      inputs[i] = read != nullptr ? read->inputs[part][i][vector] : uint4{};
    }
  }
  if (read != nullptr) {
#pragma unroll
    for (int column = 0; column < kSquares; ++column) {
      matrix.squares[column] = read->matrix.load(warp, column);
    }
  }
  const auto input_of = [&](int row) {
    return !kCommits && warp <= 2 && row < end
               ? load_vector(row_of(projected(rule, part, head), row, rule.stride), vector)
               : uint4{};
  };
  await_inputs();

  uint4 next = input_of(begin);
#pragma unroll 1
  for (int row = begin; row < end; ++row) {
    DraftInputs& draft = row_of(all_drafts, row, rule.value_heads)[head];
    const bool keeps = !kCommits && row > first_row && row < batch.decode_rows;
    const int state = batch.written_states[kCommits ? first_row : row];
    const bool stores = kCommits ? row == end - 1 : !keeps && state >= 0;
    State* written = state_of(rule, state, head);
    inputs[kPastInputs] = kCommits && part < kGate ? draft.projected[part][vector] : next;
    next = input_of(row + 1);
    if (part < kGate) {
      const Floats convolved = normed(rule, part,
                                      convolution.apply({Floats::of(inputs[0]), Floats::of(inputs[1]),
                                                         Floats::of(inputs[2]), Floats::of(inputs[3])}));
#pragma unroll
      for (int i = 0; i < kPastInputs; ++i) {
        inputs[i] = inputs[i + 1];
        if (stores && !repeats) {
          written->inputs[part][i][vector] = inputs[i];
        }
      }
      if (!repeats) {
        convolved.store(token.vectors[part], vector);
      }
      if (keeps && !repeats) {
        draft.projected[part][vector] = inputs[kPastInputs];
      }
    } else if (threadIdx.x == 2 * 32) {
      const Strengths::OfToken strengths = kCommits ? draft.strengths : Strengths(rule, head).at(rule, row, head);
      token.beta = strengths.beta;
      token.decay = exp2f(strengths.log2_decay);
      if (keeps) {
        draft.strengths = strengths;
      }
    }
    __syncthreads();

    matrix.learn(token);
    if (stores) {
#pragma unroll
      for (int column = 0; column < kSquares; ++column) {
        written->matrix.store(warp, column, matrix.squares[column]);
      }
    }
    if constexpr (!kCommits) {
      if (const float2 answers = matrix.times(token.vectors[kQuery]); lane_index() % 4 == 0) {
        token.outputs[(warp * 16) + square_row(0)] = answers.x;
        token.outputs[(warp * 16) + square_row(2)] = answers.y;
      }
    }
    __syncthreads();

    if (!kCommits && warp == 2) {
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

template <bool kCommits>
void run(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs, int chunks = 0) {
  launch<drafts_kernel<kCommits>>(queue, {dim3((rule.batch.decode_rows + chunks) * rule.value_heads), kSquares * 32},
                                  rule, reinterpret_cast<DraftInputs*>(draft_inputs));
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda {

void decode_delta_drafts(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs) {
  delta::run<false>(queue, rule, draft_inputs);
}

void exact::apply_delta_rule(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs) {
  delta::run<false>(queue, rule, draft_inputs, rule.batch.chunk_count);
}

void commit_delta_drafts(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs) {
  delta::run<true>(queue, rule, draft_inputs);
}

}  // namespace moebius::cuda
