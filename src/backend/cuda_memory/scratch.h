// What the CUDA kernels keep in the workspace, and the constants that size it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/limits.h"
#include "base/numbers.h"

namespace moebius::cuda {

// The query heads of one KV head are the rows of one tensor-core tile.
inline constexpr int kMaxHeadGroup = 16;
inline constexpr int kDecodeBlocksPerMultiprocessor = 3;

// Block b leaves the first part of a head in partial 2 * b + 1, and any other in partial 2 * b.
struct DecodePartials {
  float* outputs = nullptr;   // [partial][kMaxHeadGroup][head_size]
  float* log_sums = nullptr;  // [partial][kMaxHeadGroup], base 2
};

inline constexpr int kThinTokens = 8;  // the smallest tile

// Pairs [first, first + count) of Groups::pairs all go to `expert`. Without experts, these are simply rows.
struct alignas(16) TokenTile {
  std::int32_t expert = 0;
  std::int32_t first = 0;
  std::int32_t count = 0;
};

struct GroupTotals {
  std::int32_t tiles = 0;
  std::int32_t experts = 0;  // that have any
};

// A step's (token, choice) pairs, by expert.
struct Groups {
  std::int32_t* pairs = nullptr;  // [expert][rows]
  TokenTile* tiles = nullptr;
  GroupTotals* totals = nullptr;
};

// After a row of an MLP's gate and up: the logit of its scale, and garbage up to a whole vector.
inline constexpr int kMlpScaleColumns = 8;

inline constexpr int kSurveySlices = 32;

// What a slice of a row's logits holds. Sums and scores are relative to `highest`, the logit of `likeliest`.
struct Survey {
  float highest = 0.0F;
  TokenId likeliest = -1;  // negative if the slice is empty
  float sum = 0.0F;        // of exp(logit)
  float mass = 0.0F;       // the same at the sample's temperature
  float score = 0.0F;
  TokenId winner = -1;  // of the sample, if it had no other tokens
};

inline constexpr int kMaxExchangeBlocksPerMultiprocessor = 4;

// How many barriers a block has come to, by rank. Peers write their own entries.
struct alignas(64) Signals {
  std::array<std::uint32_t, kMaxLocalRanks> rank_barriers;
};

// Sending every row to every rank takes one barrier where reducing slices takes two, but ranks / 2 times the bytes.
// An estimate, from NVIDIA's published times for eight H200s: a barrier costs what NVLink takes to carry this much.
inline constexpr std::size_t kOneBarrierBytes = std::size_t{3} << 19U;

inline int one_barrier_rows(int ranks, int hidden) {
  return ranks <= 2 ? std::numeric_limits<int>::max() : kOneBarrierBytes / ((ranks - 1) * hidden * sizeof(Bf16));
}

// What an all-reduce of up to this many rows needs.
inline std::size_t reduce_inbox_elements(int ranks, int rows, int hidden) {
  return std::size_t{1} * hidden * std::max(2 * rows, ranks * std::min(rows, one_barrier_rows(ranks, hidden)));
}

}  // namespace moebius::cuda
