// What the collective transport needs of an arena. It follows the back end's own workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/dimensions.h"
#include "device/operands.h"

namespace moebius {

struct CollectiveBuffers {
  // With a null `base` only the sizes mean anything.
  CollectiveBuffers(const Dimensions& dimensions, std::byte* base);

  int one_swap_rows;  // up to this many, an all-reduce sends every row to every rank
  int logit_rows;     // for each owner, in one swap

  // Rows of activations, or of logits.
  Bf16* leaving;
  Bf16* arriving;

  // Of all ranks' rows under EP.
  std::int32_t* tokens;
  std::int32_t* experts;
  float* weights;

  TableWrite* chosen;       // [rank][max_samples]
  std::int32_t* greetings;  // [rank]

  std::size_t bytes;  // a multiple of 1,024
};

}  // namespace moebius
