#include "base/kv_format.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

namespace moebius {
namespace {

TEST(KvScale, TakesAGivenScaleOnlyIfItSuitsAndOtherwiseKeepsTheLargestNumberAsBf16Would) {
  std::mt19937 generator(1);
  std::uniform_real_distribution<float> exponents(-40.0F, 100.0F);
  for (int i = 0; i < 10000; ++i) {
    const float largest = std::exp2(exponents(generator));
    const float given = i % 2 == 0 ? 0.0F : to_float(to_bf16(largest * std::exp2((exponents(generator) - 50) / 8)));
    const float scale = to_float(kv_scale(largest, given));
    if (largest <= given * 448 && largest >= given * 7) {
      ASSERT_EQ(scale, given);
    } else {
      ASSERT_NEAR(scale * from_e4m3(to_e4m3(largest / scale)), largest, largest / 255);
    }
  }
}

TEST(KvScale, IsPositiveForZerosAndNotFiniteForAnOverflow) {
  EXPECT_TRUE(std::isfinite(1.0F / to_float(kv_scale(0.0F, 0.0F))));
  for (const float given : {0.0F, 1.0F}) {
    EXPECT_TRUE(std::isinf(to_float(kv_scale(std::numeric_limits<float>::infinity(), given))));
    EXPECT_TRUE(std::isnan(to_float(kv_scale(std::numeric_limits<float>::quiet_NaN(), given))));
  }
}

}  // namespace
}  // namespace moebius
