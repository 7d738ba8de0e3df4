// Counter-based randomness: a value depends on its seed and index alone, so every rank, layout and back end agrees.
#pragma once

#include <cstdint>

namespace moebius {

// The finaliser of SplitMix64. Derives independent seeds: mix_seed(seed, position), mix_seed(seed, tensor).
constexpr std::uint64_t mix_seed(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t x = seed + ((index + 1) * 0x9E3779B97F4A7C15ULL);
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// 32 random bits, in 32-bit arithmetic because sampling takes one for every token of the vocabulary.
constexpr std::uint32_t random_bits(std::uint64_t seed, std::uint32_t index) {
  std::uint32_t x = index + static_cast<std::uint32_t>(seed);
  x = (x ^ (x >> 16U)) * 0x7FEB352DU;
  x = (x ^ (x >> 15U) ^ static_cast<std::uint32_t>(seed >> 32U)) * 0x846CA68BU;
  x = (x ^ (x >> 16U)) * 0x9E3779B1U;
  return x ^ (x >> 15U);
}

// Uniform in (0, 1), both ends excluded.
constexpr float random_unit(std::uint64_t seed, std::uint32_t index) {
  return (static_cast<float>(random_bits(seed, index) >> 9U) + 0.5F) * 0x1p-23F;
}

}  // namespace moebius
