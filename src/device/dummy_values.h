// The values of dummy weights.
#pragma once

#include "base/packed_values.h"
#include "base/random.h"
#include "device/operands.h"

namespace moebius {

// Rounding to BF16 in between makes the product exact, so back ends agree whether or not they fuse multiply and add.
constexpr Bf16 dummy_value(const DummyFill& fill, int row, int column) {
  const float unit = random_unit(mix_seed(fill.seed, row), column);
  return to_bf16(fill.center + (to_float(to_bf16(fill.spread)) * to_float(to_bf16((2.0F * unit) - 1.0F))));
}

// The scales of a quantized dummy. They vary, so that a kernel that takes the wrong one is wrong, and leave room for
// any value, so that the weights are those of the BF16 dummy but for rounding. Every format holds them exactly.
struct DummyScales {
  GroupScale group;
  float row = 1.0F;

  constexpr DummyScales(const DummyFill& fill, int row_index, int column) {
    const Format& format = fill.packed.format;
    const bool by_rows = format.encoding != Encoding::kFp8Block && format.encoding != Encoding::kFp8Tensor;
    const auto group_of = [&](int index) { return format.group > 0 ? index / format.group : 0; };
    const std::uint32_t bits =
        random_bits(mix_seed(~fill.seed, by_rows ? row_index : group_of(row_index)), group_of(column));
    const float least = fill.spread / largest_code(traits_of(format.encoding).element);
    const float stretch = 1.0F + (static_cast<float>(bits % 8) / 8.0F);
    switch (format.encoding) {
      case Encoding::kFp8Channel:
      case Encoding::kFp8Tensor:
        row = least * stretch;
        break;
      case Encoding::kMxfp4:
        group.scale = from_e8m0(to_e8m0(least)) * static_cast<float>(1 + (bits % 2));
        break;
      case Encoding::kNvfp4:
        group.scale = 128.0F * stretch;
        row = least / 128.0F;
        break;
      case Encoding::kInt4Fp16:
        group.scale = from_fp16(to_fp16(least * stretch));
        break;
      default:
        group.scale = to_float(to_bf16(least * stretch));
        group.zero = format.encoding == Encoding::kInt4Wide ? 7 + static_cast<int>(bits / 8 % 2) : 8;
    }
  }
};

// Writes kBand columns of a row of fill.packed, and the scales that start there.
constexpr void fill_packed(const DummyFill& fill, int row, int column) {
  constexpr int kHalf = kBand / 2;  // the shortest group
  const Packed& packed = fill.packed;
  const EncodingTraits traits = traits_of(packed.format.encoding);
  Codes codes{};
  for (int first = column; first < column + kBand; first += kHalf) {
    const DummyScales scales(fill, fill.rows.first + row, fill.columns.first + first);
    const float inverse = 1.0F / (scales.group.scale * scales.row);
    for (int i = first; i < first + kHalf; ++i) {
      const float value = to_float(dummy_value(fill, fill.rows.first + row, fill.columns.first + i));
      codes[i - column] = encode(traits.element, i < fill.columns.count ? value * inverse : 0.0F, scales.group.zero);
    }
    if (column % packed.scales.run == 0 && (traits.scale_bytes >= kBand || row % kBand == 0)) {
      store_scale(packed, row, first, scales.group);
    }
    if (traits.row_scale_bytes > 0 && first % packed.row_scales.run == 0 &&
        (traits.row_scale_bytes >= kBand || row % kBand == 0)) {
      row_scale(packed, row, first) = scales.row;
    }
  }
  store_codes(packed, row, column, codes);
}

}  // namespace moebius
