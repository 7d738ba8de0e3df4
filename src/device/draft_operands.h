// What a draft layer needs beyond the operations of any layer.
#pragma once

#include <cstdint>

#include "device/operands.h"

namespace moebius {

// Takes rows of the hidden state's width from one array to another, or to the same place. Strides are in elements.
struct RowCopy {
  const Bf16* from = nullptr;
  int from_stride = 0;
  const float* from_residual = nullptr;  // in place of those two
  Norm norm;                             // if there is one
  Bf16* to = nullptr;
  int to_stride = 0;
  float* to_residual = nullptr;  // if given, gets the rows too
  bool residual_is_normed = false;
  int rows = 0;
};

// Makes this rank's columns of the vocabulary from a head that scores only some tokens.
struct LogitSpread {
  static constexpr float kUnscored = -1e9F;

  const float* scores = nullptr;  // [rows][width]
  int width = 0;
  const std::int32_t* columns = nullptr;  // [vocabulary_shard]: of the scores, or -1
  float* logits = nullptr;                // [rows][vocabulary_shard]
  int rows = 0;
};

}  // namespace moebius
