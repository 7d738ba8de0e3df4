// Reading and writing single values of a quantized matrix. Kernels have faster ways to read the same bytes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/packed_matrix.h"
#include "base/small_floats.h"

namespace moebius {

// Of consecutive columns of a row, one to a byte.
using Codes = std::array<std::uint8_t, kBand>;

struct GroupScale {
  float scale = 1.0F;
  int zero = 8;  // of INT4
};

// Eight 4-bit codes make a 32-bit word, with the even columns in its low half and the odd ones in its high half. One
// shift and one mask then put two neighbours where a pair of BF16 numbers has them.
constexpr unsigned nibble_shift(int column) { return (column % 2 * 16) + (column % 8 / 2 * 4); }

constexpr float largest_code(Element element) {
  return element == Element::kFp8 ? kLargestE4m3 : (element == Element::kFp4 ? kLargestE2m1 : 7.0F);
}

// The nearest to a value that has been divided by its scales.
constexpr std::uint8_t encode(Element element, float value, int zero) {
  if (element == Element::kInt4) {
    constexpr float kAligner = 0x1.8p23F;  // adding it rounds to a whole number, in the lowest bits
    const float bounded = std::min(std::max(value, static_cast<float>(-zero)), static_cast<float>(15 - zero));
    return static_cast<std::uint8_t>(std::bit_cast<int>(bounded + kAligner) + zero);
  }
  return element == Element::kFp8 ? to_e4m3(value) : to_e2m1(value);
}

constexpr float decode(Element element, std::uint8_t code, int zero) {
  if (element == Element::kInt4) {
    return static_cast<float>(code - zero);
  }
  return element == Element::kFp8 ? from_e4m3(code) : from_e2m1(code);
}

// Item `index` of the plane's entry for a row and a column.
template <typename T>
constexpr T& item_of(const Plane& plane, int row, int column, int index) {
  // NOLINTNEXTLINE(bugprone-casting-through-void): kernels call this, so it must be constexpr
  return static_cast<T*>(static_cast<void*>(plane.entry(row / kBand, column / plane.run)))[index];
}

// `column` is a multiple of kBand.
constexpr void store_codes(const Packed& packed, int row, int column, const Codes& codes) {
  const int bits = traits_of(packed.format.encoding).bits;
  for (int first = 0; first < kBand; first += packed.codes.run) {
    auto* words = &item_of<std::uint32_t>(packed.codes, row, column + first, row % kBand * 4);
    for (int word = 0; word < 4; ++word) {
      std::uint32_t joined = 0;
      for (int i = 0; i < 32 / bits; ++i) {
        joined |= std::uint32_t{codes[first + (word * 32 / bits) + i]} << (bits == 8 ? 8U * i : nibble_shift(i));
      }
      words[word] = joined;
    }
  }
}

constexpr std::uint8_t load_code(const Packed& packed, int row, int column) {
  if (traits_of(packed.format.encoding).bits == 8) {
    return item_of<std::uint8_t>(packed.codes, row, column, (row % kBand * kPieceBytes) + (column % kPieceBytes));
  }
  const auto word = item_of<std::uint32_t>(packed.codes, row, column, (row % kBand * 4) + (column % kBand / 8));
  return static_cast<std::uint8_t>(word >> nibble_shift(column) & 15U);
}

// For the run that has this row and column, which in FP8 is all of the band's. A scale that the format's type holds
// is stored exactly.
constexpr void store_scale(const Packed& packed, int row, int column, const GroupScale& group) {
  const Plane& plane = packed.scales;
  const int at = row % kBand;
  switch (packed.format.encoding) {
    case Encoding::kFp8Block:
      item_of<float>(plane, row, column, 0) = group.scale;
      break;
    case Encoding::kMxfp4:
      item_of<std::uint8_t>(plane, row, column, at) = to_e8m0(group.scale);
      break;
    case Encoding::kNvfp4:
      item_of<std::uint8_t>(plane, row, column, (2 * at) + (column % kBand / 16)) = to_e4m3(group.scale);
      break;
    case Encoding::kInt4:
      item_of<std::uint16_t>(plane, row, column, at) = to_bf16(group.scale).bits;
      break;
    case Encoding::kInt4Fp16:
      item_of<std::uint16_t>(plane, row, column, at) = to_fp16(group.scale);
      break;
    case Encoding::kInt4Wide:
      item_of<std::uint32_t>(plane, row, column, at) =
          (std::bit_cast<std::uint32_t>(group.scale) & ~15U) | static_cast<std::uint32_t>(group.zero);
      break;
    default:
      break;
  }
}

constexpr GroupScale load_scale(const Packed& packed, int row, int column) {
  const Plane& plane = packed.scales;
  const int at = row % kBand;
  switch (packed.format.encoding) {
    case Encoding::kFp8Block:
      return {item_of<float>(plane, row, column, 0)};
    case Encoding::kMxfp4:
      return {from_e8m0(item_of<std::uint8_t>(plane, row, column, at))};
    case Encoding::kNvfp4:
      return {from_e4m3(item_of<std::uint8_t>(plane, row, column, (2 * at) + (column % kBand / 16)))};
    case Encoding::kInt4:
      return {to_float(Bf16{item_of<std::uint16_t>(plane, row, column, at)})};
    case Encoding::kInt4Fp16:
      return {from_fp16(item_of<std::uint16_t>(plane, row, column, at))};
    case Encoding::kInt4Wide: {
      const auto bits = item_of<std::uint32_t>(plane, row, column, at);
      return {std::bit_cast<float>(bits & ~15U), static_cast<int>(bits & 15U)};
    }
    default:
      return {};
  }
}

// The format must have row scales. Where one serves the whole tensor, a band's rows share a copy. A matrix that lies
// by columns has a copy for each slice, so writers must name a column of each; readers may use the first.
constexpr float& row_scale(const Packed& packed, int row, int column = 0) {
  return item_of<float>(packed.row_scales, row, column,
                        packed.format.encoding == Encoding::kFp8Channel ? row % kBand : 0);
}

constexpr float load_value(const Packed& packed, int row, int column) {
  const GroupScale group = load_scale(packed, row, column);
  return decode(traits_of(packed.format.encoding).element, load_code(packed, row, column), group.zero) * group.scale *
         (packed.row_scales.data != nullptr ? row_scale(packed, row) : 1.0F);
}

}  // namespace moebius
