#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "base/packed_values.h"

namespace moebius {
namespace {

TEST(SmallFloats, HaveThePublishedValues) {
  const std::array e2m1{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (std::uint8_t code = 0; code < 8; ++code) {
    EXPECT_EQ(from_e2m1(code), e2m1.at(code));
    EXPECT_EQ(from_e2m1(code + 8), -e2m1.at(code));
  }
  EXPECT_EQ(from_e4m3(0x01), 0x1p-9F);
  EXPECT_EQ(from_e4m3(0x08), 0x1p-6F);
  EXPECT_EQ(from_e4m3(0xB8), -1.0F);
  EXPECT_EQ(from_e4m3(0x7E), 448.0F);
  EXPECT_EQ(from_fp16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_fp16(0x7BFF), 65504.0F);
  EXPECT_TRUE(std::isinf(from_fp16(0xFC00)));
  EXPECT_TRUE(std::isnan(from_fp16(0x7C01)));
  EXPECT_EQ(from_e8m0(124), 0.125F);
  EXPECT_EQ(to_e8m0(0.125F), 124);
  EXPECT_EQ(to_e8m0(0.126F), 125);
}

template <typename Code>
void expect_nearest_even(float (*widen)(Code), Code (*narrow)(float), int largest, int sign) {
  for (int code = 0; code < largest; ++code) {
    const float middle = (widen(code) + widen(code + 1)) / 2;
    ASSERT_EQ(narrow(widen(code)), code);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(narrow(middle), code + (code % 2));
    ASSERT_EQ(narrow(-std::nextafter(middle, INFINITY)), sign + code + 1);
  }
  EXPECT_EQ(narrow(1e30F), largest);
  EXPECT_EQ(narrow(-INFINITY), sign + largest);
}

TEST(SmallFloats, RoundToNearestEvenAndSaturate) {
  expect_nearest_even(from_e2m1, to_e2m1, 7, 8);
  expect_nearest_even(from_e4m3, to_e4m3, 0x7E, 0x80);
  expect_nearest_even(from_fp16, to_fp16, 0x7BFF, 0x8000);
}

constexpr std::array kQuantizedFormats{Format{Encoding::kFp8Block, 128}, Format{Encoding::kFp8Channel},
                                       Format{Encoding::kFp8Tensor},     Format{Encoding::kMxfp4, 32},
                                       Format{Encoding::kNvfp4, 16},     Format{Encoding::kInt4, 32},
                                       Format{Encoding::kInt4Fp16, 0},   Format{Encoding::kInt4Wide, 128}};

// Writes a matrix as a checkpoint's groups have it, and reads it back through each slice of its columns.
TEST(PackedMatrix, SlicesKeepEveryValueWhereGroupsStraddleThem) {
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  for (int round = 0; round < 200; ++round) {
    const Format format = kQuantizedFormats.at(round % kQuantizedFormats.size());
    const EncodingTraits traits = traits_of(format.encoding);
    const int rows = 1 + static_cast<int>(random() % 70);
    const int slice = kBand * (1 + static_cast<int>(random() % 6));
    const int columns = slice << (random() % 3);
    const bool by_columns = random() % 2 == 0;
    const Packing packing = pack_matrix(format, rows, columns, slice, by_columns);
    std::vector<std::byte> memory(packing.bytes[0] + packing.bytes[1] + packing.bytes[2]);
    const Packed packed = packing.at(memory.data(), {0, packing.bytes[0], packing.bytes[0] + packing.bytes[1]});

    const auto code_at = [&](int row, int column) {
      return static_cast<std::uint8_t>((row + (column * 7) + (column / 16)) % (traits.bits == 8 ? 127 : 16));
    };
    const auto scale_at = [&](int row, int column) {
      const int index =
          (traits.scale_bytes < kBand ? row / kBand : row) + (format.group > 0 ? column / format.group : 0);
      return GroupScale{traits.scale_bytes > 0 ? std::ldexp(1.0F, -(index % 5)) : 1.0F,
                        format.encoding == Encoding::kInt4Wide ? index % 16 : 8};
    };
    const auto row_scale_at = [&](int row) {
      return traits.row_scale_bytes == 0 ? 1.0F : static_cast<float>(traits.row_scale_bytes < kBand ? 3 : row);
    };
    for (int row = 0; row < rows; ++row) {
      Codes codes{};
      for (int column = 0; column < columns; ++column) {
        codes.at(column % kBand) = code_at(row, column);
        store_codes(packed, row, column / kBand * kBand, codes);
        store_scale(packed, row, column, scale_at(row, column));
        if (traits.row_scale_bytes > 0) {
          row_scale(packed, row, column) = row_scale_at(row);
        }
      }
    }
    for (int first = 0; first < columns; first += slice) {
      const Packed view = without_repeats(packed_from(packed, 0, first), first);
      for (int i = 0; i < rows * slice; ++i) {
        const int row = i / slice;
        const int column = first + (i % slice);
        const GroupScale group = scale_at(row, column);
        ASSERT_EQ(load_value(view, row, i % slice),
                  decode(traits.element, code_at(row, column), group.zero) * group.scale * row_scale_at(row))
            << traits.name << ", round " << round;
      }
    }
    if (by_columns) {
      const Packing one = pack_matrix(format, rows, slice, slice, true);
      for (int plane = 0; plane < kPlanes; ++plane) {
        EXPECT_EQ(one.bytes.at(plane) * (columns / slice), packing.bytes.at(plane));
        EXPECT_EQ(one.bytes.at(plane) % 32, 0);
      }
    }
  }
}

}  // namespace
}  // namespace moebius
