// Turning quantized weights into BF16 in registers.
//
// A decoder takes an octet, which is eight columns of a row, and gives any of its four pairs exactly. FP4's scales fit
// into those pairs. The others' are left as a factor, for the products of each 32 columns.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>

#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/mma.cuh"
#include "base/error.h"

namespace moebius::cuda {

inline constexpr int kStrip = 16;  // rows: half a band, and one tensor-core tile

__device__ inline __nv_bfloat162 as_pair(std::uint32_t bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); }
__device__ inline std::uint32_t as_bits(__nv_bfloat162 pair) { return reinterpret_cast<const std::uint32_t&>(pair); }
__device__ inline std::uint32_t times(std::uint32_t a, std::uint32_t b) {
  return as_bits(__hmul2(as_pair(a), as_pair(b)));
}

inline constexpr std::uint32_t kBothHalves = 0x00010001;
constexpr std::uint32_t powers_of_two(int exponent) { return ((127 + exponent) << 7) * kBothHalves; }

struct RowScale {
  float factor = 1.0F;
  std::uint32_t pair = 0;  // what a decoder needs besides
};

struct Fp8Decoder {
  using Octet = uint2;
  static constexpr int kScaleBytes = 0;  // of a row; these share a float
  static constexpr bool kLeavesFactor = true;
  static constexpr bool kHasRowScales = true;
  static constexpr float kLastFactor = 1.0F;

  __device__ static RowScale scale(SharedAddress strip, int /*row*/, int /*half*/) {
    return {*shared_pointer<float>(strip)};
  }

  // Each byte is extended by its sign. Its other bits then move to where BF16 has them, which is 2^120 too small.
  __device__ static std::uint32_t pair(Octet octet, int index, const RowScale& /*scale*/) {
    std::uint32_t extended;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(octet.x), "r"(octet.y), "r"(0x9180 + (0x2222 * index)));
    return times((extended * 16) & 0x87F087F0U, powers_of_two(120));
  }
};

template <Encoding kEncoding>
struct Int4Decoder {
  using Octet = std::uint32_t;
  static constexpr int kScaleBytes = traits_of(kEncoding).scale_bytes / kBand;
  static constexpr bool kLeavesFactor = true;
  static constexpr bool kHasRowScales = false;
  static constexpr float kLastFactor = 1.0F;
  static constexpr std::uint32_t kBase = powers_of_two(7);  // from which BF16 counts in ones

  __device__ static RowScale scale(SharedAddress strip, int row, int /*half*/) {
    if constexpr (kEncoding == Encoding::kInt4Wide) {
      const std::uint32_t bits = shared_pointer<std::uint32_t>(strip)[row];
      return {__uint_as_float(bits & ~15U), kBase + ((bits & 15U) * kBothHalves)};
    } else {
      const std::uint16_t bits = shared_pointer<std::uint16_t>(strip)[row];
      return {kEncoding == Encoding::kInt4 ? low_of(bits) : __half2float(__ushort_as_half(bits)),
              kBase + (8 * kBothHalves)};
    }
  }

  __device__ static std::uint32_t pair(Octet octet, int index, const RowScale& scale) {
    std::uint32_t raised;  // (a & b) | c, which the compiler would make two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(raised) : "r"(octet >> (4 * index)), "n"(15 * kBothHalves), "r"(kBase));
    return as_bits(__hsub2(as_pair(raised), as_pair(scale.pair)));
  }
};

// A code's bits, put where BF16 has them, are 2^126 too small. A scale can make up for only 2^110 of that, if it is to
// stay in range itself, and the rest is left until the sums are done.
template <Encoding kEncoding>
struct Fp4Decoder {
  using Octet = std::uint32_t;
  static constexpr int kScaleBytes = traits_of(kEncoding).scale_bytes / kBand;
  static constexpr bool kLeavesFactor = false;
  static constexpr bool kHasRowScales = kEncoding == Encoding::kNvfp4;
  static constexpr float kLastFactor = 0x1p16F;
  static_assert(kLargestMxfp4Scale * 0x1p110F == 0x1p127F);

  __device__ static RowScale scale(SharedAddress strip, int row, int half) {
    const std::uint8_t* bytes = shared_pointer<std::uint8_t>(strip);
    if constexpr (kEncoding == Encoding::kMxfp4) {
      return {.pair = (bytes[row] + 110U) * (kBothHalves << 7U)};
    } else {
      return {.pair =
                  times(times(bytes[(2 * row) + half] * (kBothHalves << 4U), powers_of_two(120)), powers_of_two(110))};
    }
  }

  // One product makes two copies of a code: one for its sign, and one for the rest.
  __device__ static std::uint32_t pair(Octet octet, int index, const RowScale& scale) {
    const int odd = index % 2 * 4;
    const std::uint32_t codes = (octet >> (index / 2 * 8)) & ((15 * kBothHalves) << odd);
    return times((codes * (0x1040U >> odd)) & 0x81C081C0U, scale.pair);
  }
};

template <typename Visit>
void with_decoder(Encoding encoding, Visit visit) {
  switch (encoding) {
    case Encoding::kInt4:
      return visit(Int4Decoder<Encoding::kInt4>());
    case Encoding::kInt4Fp16:
      return visit(Int4Decoder<Encoding::kInt4Fp16>());
    case Encoding::kInt4Wide:
      return visit(Int4Decoder<Encoding::kInt4Wide>());
    case Encoding::kMxfp4:
      return visit(Fp4Decoder<Encoding::kMxfp4>());
    case Encoding::kNvfp4:
      return visit(Fp4Decoder<Encoding::kNvfp4>());
    default:
      check(traits_of(encoding).element == Element::kFp8, "every quantized encoding has a decoder");
      return visit(Fp8Decoder());
  }
}

// Stands in for the group scales of a format that has none.
static __device__ const float kUnitScale = 1.0F;

__device__ inline const std::byte* scales_of(const Packed& packed, int band, int expert) {
  return packed.scales.data != nullptr ? packed.scales.entry(band, 0, expert)
                                       : reinterpret_cast<const std::byte*>(&kUnitScale);
}

// Past the matrix's end, this is the last row's.
__device__ inline float row_scale_of(const Matrix& matrix, int expert, int row) {
  const Plane& plane = matrix.packed.row_scales;
  const int at = min(row, matrix.rows - 1);
  return plane.data == nullptr
             ? 1.0F
             : reinterpret_cast<const float*>(plane.entry(
                   at / kBand, 0, expert))[matrix.packed.format.encoding == Encoding::kFp8Channel ? at % kBand : 0];
}

// What a row's finished sums are multiplied by.
template <typename Decoder>
__device__ float last_factor(const Matrix& matrix, int expert, int row) {
  return Decoder::kLastFactor * (Decoder::kHasRowScales ? row_scale_of(matrix, expert, row) : 1.0F);
}

// Weights in shared memory. Codes lie as [eight rows][piece][row], and scales as [strip][32 columns], so that
// kernels need not know how long a run is.
template <typename Decoder, int kRows, int kDepth>
struct Panel {
  static constexpr int kPieceColumns = 8 * kPieceBytes / sizeof(typename Decoder::Octet);
  static constexpr int kPieces = kDepth / kPieceColumns;
  static constexpr int kSteps = kDepth / kBand;
  static constexpr int kScaleBytes = std::max(kStrip * Decoder::kScaleBytes, 4);  // of a strip and a step
  static constexpr int kScaleCopies = ceil_div(kScaleBytes, 16);
  static constexpr int kCodeBytes = kRows * kPieces * kPieceBytes;
  static constexpr int kBytes = round_up(kCodeBytes + (kRows / kStrip * kSteps * kScaleBytes), 128);

  __device__ static SharedAddress codes(int row, int piece) {
    return (((row / 8 * kPieces) + piece) * 128) + (row % 8 * kPieceBytes);
  }
  __device__ static SharedAddress scales(int strip, int step) {
    return kCodeBytes + (((strip * kSteps) + step) * kScaleBytes);
  }
};

__device__ inline int runs_in(const Packed& packed, int columns) { return columns >> (31 - __clz(packed.scales.run)); }

// One of Panel::kScaleCopies, or zeros.
template <typename Decoder>
__device__ void copy_scales(SharedAddress target, const std::byte* source, bool read) {
  if constexpr (Decoder::kScaleBytes == 0) {
    copy_word_async(target, source, read);
  } else {
    copy_async(target, source, read);
  }
}

// Where a strip of weights comes from. One past the matrix's end is its last again.
template <typename Decoder>
class StripSource {
 public:
  __device__ StripSource(const Matrix& matrix, int expert, int first_row) {
    const Packed& packed = matrix.packed;
    const unsigned row = min(first_row, matrix.rows - 1) & ~(kStrip - 1);
    codes_ = packed.codes.entry(row / kBand, 0, expert) + (row % kBand * kPieceBytes);
    scales_ = scales_of(packed, row / kBand, expert) + (row % kBand * Decoder::kScaleBytes);
  }

  // These take any matrix of the same shape and format as the strip's.
  __device__ const std::byte* codes(const Packed& like, int row, int piece) const {
    return row_of(codes_ + (row * kPieceBytes), piece, like.codes.run_stride);
  }
  __device__ const std::byte* scales(const Packed& like, int column) const {
    return row_of(scales_, runs_in(like, column), like.scales.run_stride);
  }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
};

// A strip's 32 columns as the first operands of two products, and what its upper and lower rows are yet to be
// multiplied by.
struct Fragments {
  uint4 first;
  uint4 second;
  float factors[2];
};

__device__ inline Fragments fragments_of(const std::uint32_t (&pairs)[2][4], const float (&factors)[2]) {
  return {{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]},
          {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]},
          {factors[0], factors[1]}};
}

// A lane's upper and lower row of a strip's 32 columns, as they lie in a panel.
template <typename Decoder>
struct StripCodes {
  using Octet = typename Decoder::Octet;
  static constexpr int kPieces = 4 * sizeof(Octet) / kPieceBytes;

  uint4 pieces[2][kPieces];
  RowScale scales[2][2];  // of each 16 columns

  template <typename P>
  __device__ static StripCodes read(SharedAddress panel, int strip, int step) {
    StripCodes codes;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const SharedAddress first =
          panel + P::codes((strip * kStrip) + (lower * 8), step * kPieces) + (lane_index() / 4 * kPieceBytes);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        codes.pieces[lower][i] = *shared_pointer<uint4>(first + (i * 128));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes.scales[lower][half] =
            Decoder::scale(panel + P::scales(strip, step), (lower * 8) + (lane_index() / 4), half);
      }
    }
    return codes;
  }

  // With kFolded no factors are left, at the price of rounding each weight to BF16.
  template <bool kFolded>
  __device__ Fragments widen() const {
    std::uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const RowScale& scale = scales[i / 4][i % 4 / 2];
      std::uint32_t& pair = pairs[i / 4][i % 4];
      pair = Decoder::pair(reinterpret_cast<const Octet*>(pieces[i / 4])[i % 4], lane_index() % 4, scale);
      if constexpr (kFolded && std::is_same_v<Decoder, Int4Decoder<Encoding::kInt4>>) {
        pair = times(pair, __byte_perm(__float_as_uint(scale.factor), 0, 0x3232));
      } else if constexpr (kFolded && Decoder::kLeavesFactor) {  // in two parts, so that only the product is rounded
        const std::uint32_t high = pack_pair(scale.factor, scale.factor);
        const float rest = scale.factor - low_of(high);
        pair = as_bits(__hfma2(as_pair(pair), as_pair(high), as_pair(times(pair, pack_pair(rest, rest)))));
      }
    }
    return fragments_of(pairs, {scales[0][0].factor, scales[1][0].factor});
  }
};

// sums += weights * inputs, for 32 columns.
template <bool kHasFactors>
__device__ void multiply_step(float (&sums)[4], const Fragments& weights, uint4 inputs) {
  float products[4] = {};
  float* target = kHasFactors ? products : sums;
  mma(target, weights.first, inputs.x, inputs.y);
  mma(target, weights.second, inputs.z, inputs.w);
  if constexpr (kHasFactors) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] += products[i] * weights.factors[i / 2];
    }
  }
}

}  // namespace moebius::cuda
