// A row of logits as a thread block reads it.
#pragma once

#include <cuda/std/utility>

#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda {

// Orders by score, then by lowest id. 0 is below every token.
using Candidate = unsigned long long;
__device__ inline Candidate candidate(float score, TokenId token) {
  return (Candidate{ordered_bits(score)} << 32U) | ~static_cast<std::uint32_t>(token);
}
__device__ inline TokenId token_of(Candidate c) { return static_cast<TokenId>(~static_cast<std::uint32_t>(c)); }
__device__ inline float score_of(Candidate c) { return from_ordered_bits(c >> 32U); }
__device__ inline Candidate best_of_block(Candidate mine) { return reduce_block(mine, Candidate{0}, Max{}); }
__device__ inline float fast_exp(float x) { return fast_exp2(x * 1.44269504F); }
__device__ inline float sum_of_block(float mine) { return reduce_block(mine, 0.0F, Sum{}); }

// The tokens from `first`, a multiple of 4, up to `end`.
struct RowOfLogits {
  const float* logits;
  int first;
  int end;

  __device__ float at(TokenId token) const { return tamed(logits[token]); }

  // Calls visit(logit, token) on this thread's tokens, in rising order.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int kAtOnce = 4;
    const int quads = end / 4;
    for (int quad = (first / 4) + threadIdx.x; quad < quads; quad += kAtOnce * blockDim.x) {
      float4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        loaded[i] = reinterpret_cast<const float4*>(logits)[min(quad + (i * blockDim.x), quads - 1)];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const int at = quad + (i * blockDim.x); at < quads) {
          visit(tamed(loaded[i].x), at * 4);
          visit(tamed(loaded[i].y), (at * 4) + 1);
          visit(tamed(loaded[i].z), (at * 4) + 2);
          visit(tamed(loaded[i].w), (at * 4) + 3);
        }
      }
    }
    if (const TokenId token = (quads * 4) + threadIdx.x; token < end) {
      visit(at(token), token);
    }
  }

  // The likeliest of this thread's tokens.
  __device__ Candidate own_best() const {
    float highest = -INFINITY;
    TokenId likeliest = -1;
    for_each([&](float logit, TokenId token) {
      likeliest = logit > highest ? token : likeliest;
      highest = fmaxf(highest, logit);
    });
    return likeliest < 0 ? 0 : candidate(highest, likeliest);
  }
};

// Each thread's few likeliest tokens. Those that a sample with top-k can reach are nearly always among them, and then
// it needs no further pass over the row.
class Shortlist {
 public:
  static constexpr int kLength = 4;  // a thread's tokens come in fours, and neighbours are often alike

  __device__ explicit Shortlist(const RowOfLogits& row) {
    row.for_each([&](float logit, TokenId token) {
      if (logit > logits_[kLength - 1]) {
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          if (logit > logits_[i]) {
            logit = ::cuda::std::exchange(logits_[i], logit);
            token = ::cuda::std::exchange(tokens_[i], token);
          }
        }
      }
      likeliest_left_out_ = fmaxf(likeliest_left_out_, logit);
    });
  }

  // Of this thread's tokens.
  __device__ float likeliest_left_out() const { return likeliest_left_out_; }

  // Places that no token took have a logit of minus infinity.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      visit(logits_[i], tokens_[i]);
    }
  }

 private:
  float logits_[kLength] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  TokenId tokens_[kLength] = {};
  float likeliest_left_out_ = -INFINITY;
};

// Calls visit(place, candidate) for the `count` likeliest, each on one thread. Each round takes the best of the
// threads' bests, and that thread alone looks for its next.
template <typename Visit>
__device__ void for_likeliest(const RowOfLogits& row, int count, Visit visit) {
  Candidate mine = count > 0 ? row.own_best() : 0;
  for (int place = 0; place < min(count, row.end); ++place) {
    if (const Candidate best = best_of_block(mine); mine == best) {
      visit(place, best);
      mine = 0;
      row.for_each([&](float logit, TokenId token) {
        const Candidate other = candidate(logit, token);
        mine = other < best ? max(mine, other) : mine;
      });
    }
  }
}

}  // namespace moebius::cuda
