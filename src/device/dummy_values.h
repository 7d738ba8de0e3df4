// The values of dummy weights.
#pragma once

#include "base/random.h"
#include "device/operands.h"

namespace moebius {

// Rounding to BF16 in between makes the product exact, so back ends agree whether or not they fuse multiply and add.
constexpr Bf16 dummy_value(const DummyFill& fill, int row, int column) {
  const float unit = random_unit(mix_seed(fill.seed, row), column);
  return to_bf16(fill.center + (to_float(to_bf16(fill.spread)) * to_float(to_bf16((2.0F * unit) - 1.0F))));
}

}  // namespace moebius
