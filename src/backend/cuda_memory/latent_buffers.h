// What latent attention keeps in the workspace. A line is one head of one row or token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/bump_allocator.h"
#include "device/dimensions.h"

namespace moebius::cuda {

inline constexpr int kAbsorbedSize = kLatentSize + kLatentRopeSize;
inline constexpr int kMostBlockLines = 64;  // that a multiprocessor attends with at once
inline constexpr int kSoftmaxFloats = 8;    // the highest score and the sum, padded to a sector
inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMostWeightTerms = 4;
inline constexpr int kPositionBits = 23;  // of a token that an indexer can choose

// Lines that attend together, and the stretches of the work that have their tokens. More than one leave partials.
struct alignas(16) SplitUnit {
  Range lines;
  Range stretches;
};

struct AbsorbedBuffers {
  int lines = 0;
  Bf16* queries = nullptr;      // [lines][kAbsorbedSize]
  Bf16* attended = nullptr;     // [lines][kLatentSize]
  SplitUnit* splits = nullptr;  // [unit], or [stretch] if those are fewer
  Bf16* partials = nullptr;     // [stretch][2][a unit's lines][kLatentSize]
  float* log_sums = nullptr;    // for each line of those, base 2
};

struct ExpandedBuffers {
  int tokens = 0;
  int token_lines = 0;
  int row_lines = 0;
  Bf16* latents = nullptr;     // [tokens][kLatentSize]
  Bf16* rope_keys = nullptr;   // [tokens][kLatentRopeSize]
  Bf16* heads = nullptr;       // [token_lines][the plain key, the value]
  float* suspended = nullptr;  // [row_lines][value_size + kSoftmaxFloats]: the sums of rows that have tokens to come
};

struct IndexBuffers {
  int rows = 0;
  std::size_t score_count = 0;
  Bf16* queries = nullptr;          // [rows][heads][kIndexSize]
  Bf16* weights = nullptr;          // [rows][terms][heads, padded to a multiple of 8]
  std::uint32_t* scores = nullptr;  // as ordered_bits
};

struct LatentBuffers {
  int lines = 0;              // of a step
  std::span<Bf16> projected;  // what is made of the inputs, then the queries. Later, the output's FP8 inputs.
  Bf16* query_inputs = nullptr;
  Bf16* outputs = nullptr;

  // These overlap. Each holds part of a step, whose work is then done in several passes.
  AbsorbedBuffers absorbed;
  ExpandedBuffers expanded;
  IndexBuffers index;
};

// Throws if the kernels cannot run a latent mixer of these dimensions.
LatentBuffers allocate_latent(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors);

}  // namespace moebius::cuda
