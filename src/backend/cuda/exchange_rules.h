// What the direct exchanges do unless the options say otherwise. These are estimates for NVLink, and were never timed.
#pragma once

#include <algorithm>

#include "backend/cuda_memory/scratch.h"
#include "device/dimensions.h"

namespace moebius::cuda {

// Each block fences and signals every peer, which is dear only over a link. But the same kernels sum terms and
// normalise rows, and with fewer blocks than this they could not keep their own card's memory busy.
inline int default_exchange_blocks(int multiprocessors, bool separate_cards) {
  return multiprocessors * (separate_cards ? 2 : kMaxExchangeBlocksPerMultiprocessor);
}

// Each half of a step reads the weights again, so each must have enough tokens for an expert to hide that. On a shared
// card an exchange and the arithmetic want the same memory, so nothing is gained.
inline int default_overlap_rows(const Dimensions& dimensions, bool separate_cards) {
  constexpr int kLeastRows = 2048;
  constexpr int kExpertTokens = 192;
  const int half = kExpertTokens * dimensions.experts / std::max(dimensions.experts_per_token, 1);
  return separate_cards ? std::max(kLeastRows, 2 * half) : 0;
}

}  // namespace moebius::cuda
