// What a rank's operations and exchanges work with.
#pragma once

#include "backend/cpu/thread_pool.h"
#include "backend/cpu/workspace.h"
#include "device/dimensions.h"
#include "device/operands.h"

namespace moebius::cpu {

// Rows in a task that only adds or copies them.
inline constexpr int kLightRows = 8;

struct Rank {
  int index = 0;
  Dimensions dimensions;
  Workspace workspace;
  ThreadPool thread_pool;
};

inline TokenId token_at(const Embedding& embedding, int row) {
  const std::int32_t token = embedding.tokens[row];
  return token >= 0 ? token : embedding.last_tokens[last_token_of(token)];  // the mapping is its own inverse
}

}  // namespace moebius::cpu
