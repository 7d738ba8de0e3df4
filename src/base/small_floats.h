// Floating-point numbers narrower than BF16's range, as their bits. Narrowing rounds to nearest, ties to even, and
// saturates. Nothing branches, so loops over these are vectorised.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace moebius {

// A sign, then these many bits of exponent and mantissa. The exponent has the usual bias.
template <unsigned kExponentBits, unsigned kMantissaBits>
class SmallFloat {
 public:
  static constexpr std::uint32_t kSign = 1U << (kExponentBits + kMantissaBits);

  // As if no pattern meant an infinity or a NaN.
  static constexpr float widen(std::uint32_t bits) {
    const std::uint32_t rest = bits & (kSign - 1);
    const float magnitude = rest < (1U << kMantissaBits) ? static_cast<float>(static_cast<int>(rest)) * kLeast
                                                         : std::bit_cast<float>((rest << kDropped) + kRebias);
    return (bits & kSign) != 0 ? -magnitude : magnitude;
  }

  // A NaN becomes `largest`.
  static constexpr std::uint32_t narrow(float value, float largest) {
    // Adding this leaves a subnormal's mantissa, rounded, in the lowest bits.
    constexpr float kAligner = kLeast * 0x1p23F;
    const auto all = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t bits = std::min(all & 0x7FFFFFFFU, std::bit_cast<std::uint32_t>(largest));
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(bits) + kAligner) - std::bit_cast<std::uint32_t>(kAligner);
    const std::uint32_t normal = (bits - kRebias + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1U)) >> kDropped;
    return (bits < kRebias + (1U << 23U) ? subnormal : normal) | ((all >> 31U) * kSign);
  }

 private:
  static constexpr unsigned kDropped = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = (128 - (1U << (kExponentBits - 1))) << 23U;
  static constexpr float kLeast = std::bit_cast<float>(kRebias + (1U << 23U) - (kMantissaBits << 23U));
};

inline constexpr float kLargestFp16 = 65504.0F;
inline constexpr float kLargestE4m3 = 448.0F;
inline constexpr float kLargestE2m1 = 6.0F;

constexpr float from_fp16(std::uint16_t bits) {
  const std::uint32_t not_finite = (bits & 0x7C00U) == 0x7C00U ? 0x7F800000U : 0;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(SmallFloat<5, 10>::widen(bits)) | not_finite);
}
constexpr std::uint16_t to_fp16(float value) {
  return static_cast<std::uint16_t>(SmallFloat<5, 10>::narrow(value, kLargestFp16));
}

// FP8. It has no infinity, and these two take no notice of its NaN.
constexpr float from_e4m3(std::uint8_t bits) { return SmallFloat<4, 3>::widen(bits); }
constexpr std::uint8_t to_e4m3(float value) {
  return static_cast<std::uint8_t>(SmallFloat<4, 3>::narrow(value, kLargestE4m3));
}
constexpr bool is_e4m3_nan(std::uint8_t bits) { return (bits & 0x7FU) == 0x7FU; }

// FP4, in the low four bits.
constexpr float from_e2m1(std::uint8_t bits) { return SmallFloat<2, 1>::widen(bits); }
constexpr std::uint8_t to_e2m1(float value) {
  return static_cast<std::uint8_t>(SmallFloat<2, 1>::narrow(value, kLargestE2m1));
}

// MXFP4's scale, a power of two. The lowest, 2^-127, reads as zero.
constexpr float from_e8m0(std::uint8_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 23U); }
// Rounds a positive number up.
constexpr std::uint8_t to_e8m0(float value) {
  return static_cast<std::uint8_t>((std::bit_cast<std::uint32_t>(value) + 0x7FFFFFU) >> 23U);
}

}  // namespace moebius
