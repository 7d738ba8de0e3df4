// Choosing each token's experts, and sorting the choices into the tiles of the expert GEMMs.
#pragma once

#include <cstdint>

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/queue.h"

namespace moebius::cuda {

struct Grouping {
  const std::int32_t* choices = nullptr;  // [rows][experts_per_token]; negative for none
  int rows = 0;
  int experts_per_token = 0;
  int experts = 0;
  int tile_tokens = 0;  // an expert's pairs are cut into the fewest tiles this large, of about equal size
  int granule = 0;      // of which all but the last are multiples, as far as tile_tokens allows
  Groups groups;
  std::int32_t* counters = nullptr;  // [kMaxExperts + 1], zero between calls
};

struct Choosing {
  const float* logits = nullptr;  // [rows][logit_stride]
  int logit_stride = 0;
  int experts = 0;
  Routing routing;
  const float* bias = nullptr;  // as in Router
  const float* choice_bias = nullptr;
  const std::int32_t* positions = nullptr;
  std::int32_t* choices = nullptr;  // slots
  float* weights = nullptr;
  const std::int32_t* slots = nullptr;  // as in Slotting
  std::uint32_t* tokens = nullptr;
  std::int32_t* record = nullptr;  // if given, like `choices` but of experts
};

// grouping.choices must be choosing.choices.
void choose_and_group(Queue& queue, const Choosing& choosing, const Grouping& grouping);
void group(Queue& queue, const Grouping& grouping);

}  // namespace moebius::cuda
