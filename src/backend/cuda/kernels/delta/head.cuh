// One head of the delta rule: where its inputs and its state lie, and what happens to each of its tokens alone.
#pragma once

#include <numbers>

#include "backend/cuda/kernels/delta/delta.h"
#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda::delta {

inline constexpr int kVectors = kDeltaHeadSize / 8;
inline constexpr int kSquares = kDeltaHeadSize / 16;  // along a side of a matrix
inline constexpr int kPastInputs = kDeltaTaps - 1;

enum Part : int { kQuery, kKey, kValue, kGate };

// S', whose rows are value channels, as tensor cores hold it: in squares of 16 x 16. Value i of a lane's Floats is at
// square_row(i) and square_column(i). Packed, they are the same square as the left operand of a product.
struct Squares {
  float4 halves[kSquares][kSquares][2][32];

  // Each is read and written once a step, so it should not push anything out of L2.
  __device__ Floats load(int row, int column) const {
    const float4 a = __ldcs(&halves[row][column][0][lane_index()]);
    const float4 b = __ldcs(&halves[row][column][1][lane_index()]);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ void store(int row, int column, const Floats& square) {
    const float* at = square.at;
    __stcs(&halves[row][column][0][lane_index()], float4{at[0], at[1], at[2], at[3]});
    __stcs(&halves[row][column][1][lane_index()], float4{at[4], at[5], at[6], at[7]});
  }
};

__device__ inline int square_row(int i) { return (lane_index() / 4) + (i / 2 % 2 * 8); }
__device__ inline int square_column(int i) { return (lane_index() % 4 * 2) + (i % 2) + (i / 4 * 8); }

struct State {
  Squares matrix;
  uint4 inputs[kGate][kPastInputs][kVectors];  // of each convolution, the oldest first
};
static_assert(sizeof(State) == kDeltaBlockBytes);

__device__ inline State* state_of(const DeltaRule& rule, int state, int head) {
  return row_of(reinterpret_cast<State*>(rule.states), state, rule.value_heads) + head;
}

// That a decode row or a chunk starts from, or null.
__device__ inline const State* read_state(const DeltaRule& rule, int first_row, int head) {
  const int state = rule.batch.read_states[first_row];
  // In this form neither load waits for the other.
  return min(rule.batch.positions[first_row] - 1, state) >= 0 ? state_of(rule, state, head) : nullptr;
}

__device__ inline int key_head_of(const DeltaRule& rule, int head) { return head * rule.key_heads / rule.value_heads; }

// A value head's first, within the part.
__device__ inline int first_channel(const DeltaRule& rule, int part, int head) {
  return (part < kValue ? key_head_of(rule, head) : head) * kDeltaHeadSize;
}

// In the first row.
__device__ inline const Bf16* projected(const DeltaRule& rule, int part, int head) {
  const int heads_before = part == kGate ? (2 * rule.key_heads) + rule.value_heads : part * rule.key_heads;
  return rule.buffers.projected + (heads_before * kDeltaHeadSize) + first_channel(rule, part, head);
}

// fast_sigmoid without its care for tiny powers, which would be a tenth of the work here.
__device__ inline float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + fast_exp2(-std::numbers::log2e_v<float> * x));
}

// The convolution and SiLU of one vector of a head.
class Convolution {
 public:
  Convolution() = default;
  __device__ Convolution(const DeltaRule& rule, int part, int head, int vector) {
    const Bf16* taps = row_of(rule.taps[part], first_channel(rule, part, head) + (vector * 8), kDeltaTaps);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      taps_[i] = load_vector(taps, i);
    }
  }

  __device__ Floats apply(const Floats (&inputs)[kDeltaTaps]) const {
    Floats outputs;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Floats taps = Floats::of(taps_[i / 2]);
      float sum = 0.0F;
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; ++tap) {
        sum += taps.at[(i % 2 * kDeltaTaps) + tap] * inputs[tap].at[i];
      }
      outputs.at[i] = sum * sigmoid(sum);
    }
    return outputs;
  }

 private:
  uint4 taps_[4];  // each of two channels
};

__device__ inline Floats scaled(Floats values, float factor) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values.at[i] *= factor;
  }
  return values;
}

// Gives a query or key its length. Each half of the warp holds a head.
__device__ inline Floats normed(const DeltaRule& rule, int part, const Floats& vector) {
  const float inverse = rsqrtf(reduce_lanes<kVectors>(vector.sum_of_squares(), Sum{}) + 1e-6F);
  return scaled(vector, part == kValue ? 1.0F : inverse * (part == kQuery ? rule.scale : 1.0F));
}

// How strongly a head's tokens write and forget.
class Strengths {
 public:
  Strengths() = default;
  __device__ Strengths(const DeltaRule& rule, int head)
      : log_rate_(rule.decay_rates[head]), bias_(rule.decay_biases[head]) {}

  struct OfToken {
    float beta = 0.0F;
    float log2_decay = 0.0F;
  };

  __device__ OfToken at(const DeltaRule& rule, int row, int head) const {
    // Nothing is left after such a decay, and a larger one would swamp its tile's others in their sums.
    constexpr float kLeast = -64.0F;
    const Bf16* logits = row_of(rule.buffers.projected, row, rule.stride) + head;
    const float beta = low_of(logits[rule.beta_column].bits);
    const float x = low_of(logits[rule.decay_column].bits) + bias_;
    const float softplus = fmaxf(x, 0.0F) + log1pf(__expf(-fabsf(x)));
    return {sigmoid(beta), fmaxf(-std::numbers::log2e_v<float> * __expf(log_rate_) * softplus, kLeast)};
  }

 private:
  float log_rate_;
  float bias_;
};

// A vector of the head's output, given the sum of squares of all of them.
__device__ inline uint4 gated_norm(const Norm& norm, Floats output, float squares, uint4 weights, uint4 gates) {
  const float inverse = rsqrtf((squares / kDeltaHeadSize) + norm.epsilon);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float gate = Floats::of(gates).at[i];
    output.at[i] *= inverse * (Floats::of(weights).at[i] + norm.offset) * gate * sigmoid(gate);
  }
  return output.packed();
}

// In the first row.
__device__ inline Bf16* outputs_of(const DeltaRule& rule, int head) {
  return rule.buffers.outputs + (head * kDeltaHeadSize);
}

}  // namespace moebius::cuda::delta
