// The number formats that weights are kept in. Every dialect of checkpoint is read into one of these few.
//
// A quantized weight is (code - zero point) * group scale * row scale, where a format may lack any but the code.
#pragma once

#include <cstdint>

namespace moebius {

enum class Element : std::uint8_t { kBf16, kFp8, kInt4, kFp4 };

enum class Encoding : std::uint8_t {
  kBf16,
  kFp8Block,    // an FP32 scale for each square of `group` rows and columns
  kFp8Channel,  // an FP32 scale for each row
  kFp8Tensor,   // one FP32 scale
  kMxfp4,       // an E8M0 scale for each 32 columns of a row, of at most kLargestMxfp4Scale
  kNvfp4,       // a positive E4M3 scale for each 16 columns of a row, and one FP32 scale over those
  kInt4,        // a BF16 scale for each `group` columns of a row; the zero point is 8
  kInt4Fp16,    // the same with FP16 scales
  kInt4Wide,    // the same with FP32 scales, whose lowest four bits give way to any zero point
};

// Kernels fold a larger one into BF16 with no room left. It would make weights of about a million.
inline constexpr float kLargestMxfp4Scale = 0x1p17F;

struct Format {
  Encoding encoding = Encoding::kBf16;
  int group = 0;            // columns that share a scale: 16 in NVFP4, and otherwise a multiple of 32, or 0 for all
  bool fp8_inputs = false;  // FP8 weights that are meant for FP8 activations, which a back end may then use

  [[nodiscard]] constexpr bool is_quantized() const { return encoding != Encoding::kBf16; }
  bool operator==(const Format&) const = default;
};

// Quantized matrices are cut only at multiples of this many rows or columns. So many rows are a band.
inline constexpr int kBand = 32;

struct EncodingTraits {
  const char* name;  // nvcc drops, without a word, code that makes a string_view
  Element element;
  int bits;
  int scale_bytes;      // of a band, for each run of columns
  int row_scale_bytes;  // of a band
};

constexpr EncodingTraits traits_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFp8Block:
      return {"FP8 in blocks", Element::kFp8, 8, 4, 0};
    case Encoding::kFp8Channel:
      return {"FP8 by channel", Element::kFp8, 8, 0, 4 * kBand};
    case Encoding::kFp8Tensor:
      return {"FP8 by tensor", Element::kFp8, 8, 0, 4};
    case Encoding::kMxfp4:
      return {"MXFP4", Element::kFp4, 4, kBand, 0};
    case Encoding::kNvfp4:
      return {"NVFP4", Element::kFp4, 4, 2 * kBand, 4};
    case Encoding::kInt4:
      return {"INT4 with BF16 scales", Element::kInt4, 4, 2 * kBand, 0};
    case Encoding::kInt4Fp16:
      return {"INT4 with FP16 scales", Element::kInt4, 4, 2 * kBand, 0};
    case Encoding::kInt4Wide:
      return {"INT4 with zero points", Element::kInt4, 4, 4 * kBand, 0};
    case Encoding::kBf16:
      break;
  }
  return {"BF16", Element::kBf16, 16, 0, 0};
}

}  // namespace moebius
