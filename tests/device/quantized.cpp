#include "device/quantized.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/packed_values.h"
#include "base/random.h"

namespace moebius {
namespace {

float sign_of_exact(int column) { return column % 3 == 0 ? -1.0F : 1.0F; }

// Draws one expert's codes and scales.
class MatrixWriter {
 public:
  MatrixWriter(const Format& format, const MatrixShape& shape, std::uint64_t seed)
      : format_(format), traits_(traits_of(format.encoding)), shape_(shape), seed_(seed) {
    // Most FP8 codes are as a quantizer would make them, or the few large ones would hide all others.
    for (std::size_t i = 0; i < codes_.size(); ++i) {
      const auto any = static_cast<std::uint8_t>(i % (1U << traits_.bits));
      const float uniform = kLargestE4m3 * ((2.0F * random_unit(seed, i)) - 1.0F);
      codes_[i] = traits_.bits == 8 && (i >= 256 || is_e4m3_nan(any)) ? to_e4m3(uniform) : any;
    }
    const float code_size = traits_.bits == 8 ? 230.0F : (traits_.element == Element::kFp4 ? 2.9F : 5.0F);
    unit_ = shape.deviation / (code_size * std::sqrt(static_cast<float>(shape.columns)));
  }

  // `packed` has `columns` of the checkpoint's, from `first_column` on.
  void write(const Packed& packed, int first_column, int columns) const {
    for (int row = 0; row < round_up(shape_.rows, kBand); ++row) {
      const bool zeros = row < shape_.rows && is_zero(row);
      const std::uint64_t row_seed = mix_seed(seed_, row);
      for (int column = 0; column < columns; column += kBand) {
        Codes codes{};
        for (int i = 0; i < kBand && !zeros; ++i) {
          codes[i] = codes_[random_bits(row_seed, column + i) % codes_.size()];
          if (shape_.lone_rows) {
            codes[i] = to_e4m3(std::copysign(from_e4m3(codes[i]), sign_of_exact(column + i)));
          }
        }
        store_codes(packed, row, column, codes);
        for (const int half : {column, column + (kBand / 2)}) {
          store_scale(packed, row, half, group_scale(row, first_column + half));
        }
        if (traits_.row_scale_bytes > 0) {
          row_scale(packed, row, column) = scale_of_row(row);
        }
      }
    }
  }

 private:
  [[nodiscard]] bool is_zero(int row) const {
    const int first = row / kLongestRun * kLongestRun;
    return shape_.lone_rows &&
           row - first != random_below(std::min(kLongestRun, shape_.rows - first), shape_.rows, first);
  }

  // Mostly within a factor of three, since results are compared with others of their row.
  [[nodiscard]] float factor(std::uint64_t seed, float extreme_binades, bool may_be_tiny) const {
    const float where = random_unit(seed, 0);
    if (shape_.extreme_scales) {
      return std::exp2(-extreme_binades * where);
    }
    return 1.5F * std::exp2(-1.5F * where) * (may_be_tiny && random_bits(seed, 1) % 16 == 0 ? 0x1p-7F : 1.0F);
  }

  [[nodiscard]] GroupScale group_scale(int row, int column) const {
    const bool by_bands = format_.encoding == Encoding::kFp8Block;
    const std::uint64_t seed =
        mix_seed(mix_seed(~seed_, by_bands ? row / kBand : row), format_.group > 0 ? column / format_.group : 0);
    if (format_.encoding == Encoding::kNvfp4) {
      return {factor(seed, 17.0F, true) * (shape_.extreme_scales ? kLargestE4m3 : 128.0F)};
    }
    const float largest = format_.encoding == Encoding::kMxfp4 ? kLargestMxfp4Scale : 4096.0F;
    const float scale = factor(seed, format_.encoding == Encoding::kInt4Fp16 ? 35.0F : 60.0F, !by_bands) *
                        (shape_.extreme_scales ? largest : unit_);
    const bool is_negative = traits_.element == Element::kInt4 && random_bits(seed, 2) % 2 == 0;
    const int zero = format_.encoding == Encoding::kInt4Wide ? static_cast<int>(random_bits(seed, 3) % 16) : 8;
    // Codes lie further from a zero point that is off center.
    const float whole = (is_negative ? -scale : scale) / std::hypot(1.0F, static_cast<float>(zero - 8) / 4.6F);
    return {shape_.short_scales ? std::bit_cast<float>(std::bit_cast<std::uint32_t>(whole) & 0xFFF00000U) : whole,
            zero};
  }

  [[nodiscard]] float scale_of_row(int row) const {
    const std::uint64_t seed = mix_seed(seed_ + 1, format_.encoding == Encoding::kFp8Channel ? row : 0);
    return unit_ * factor(seed, 30.0F, false) / (format_.encoding == Encoding::kNvfp4 ? 128.0F : 1.0F);
  }

  Format format_;
  EncodingTraits traits_;
  MatrixShape shape_;
  std::uint64_t seed_;
  std::array<std::uint8_t, 1024> codes_{};
  float unit_;
};

// Writes the plane of a BF16 matrix, and returns its values.
Floats write_bf16(const MatrixShape& shape, int stride, std::uint64_t seed, std::span<std::byte> plane) {
  const Tensor drawn(seed, shape.rows, shape.columns, shape.deviation / std::sqrt(static_cast<float>(shape.columns)));
  std::vector<Bf16> bits(plane.size() / sizeof(Bf16), kNan);
  Floats values;
  for (int row = 0; row < shape.rows; ++row) {
    for (int column = 0; column < shape.columns; ++column) {
      bits[shape.by_columns ? (column * shape.rows) + row : (row * stride) + shape.first_column + column] =
          to_bf16(values.emplace_back(drawn.row(row)[column]));
    }
  }
  std::ranges::copy(std::as_bytes(std::span(bits)), plane.begin());
  return values;
}

Packed view_of(const Packed& held, const MatrixShape& shape) {
  return without_repeats(packed_from(held, 0, shape.by_columns ? 0 : shape.first_column), shape.first_column);
}

}  // namespace

TestMatrix::TestMatrix(Rig& rig, const Format& format, const MatrixShape& shape, std::uint64_t seed)
    : format_(format),
      shape_(shape),
      stride_(shape.by_columns ? shape.columns : shape.first_column + shape.columns + shape.cut) {
  packing_ = format.is_quantized() ? pack_matrix(format, shape.rows, stride_, shape.cut, shape.by_columns)
                                   : Packing{.bytes = {sizeof(Bf16) * shape.rows * stride_}};
  const auto& bytes = packing_.bytes;
  for (const std::size_t plane_bytes : bytes) {
    planes_.push_back(rig.reserve<std::byte>(ceil_div(shape.experts, rig.ranks()), plane_bytes));
  }
  const std::array<std::size_t, kPlanes> offsets{0, bytes[0], bytes[0] + bytes[1]};
  std::vector<std::byte> host(offsets[2] + bytes[2]);
  for (int expert = 0; expert < shape.experts; ++expert) {
    Floats values(std::size_t{1} * shape.rows * shape.columns);
    if (format.is_quantized()) {
      const Packed held = packing_.at(host.data(), offsets);
      MatrixWriter(format, shape, mix_seed(seed, expert))
          .write(held, shape.by_columns ? shape.first_column : 0, stride_);
      const Packed view = view_of(held, shape);
      auto value = values.begin();
      for (int row = 0; row < shape.rows; ++row) {
        for (int column = 0; column < shape.columns; ++column) {
          *value++ = load_value(view, row, column);
        }
      }
    } else {
      values = write_bf16(shape, stride_, mix_seed(seed, expert), host);
    }
    values_.emplace_back(std::move(values), shape.columns);
    for (int plane = 0; plane < kPlanes; ++plane) {
      planes_[plane].write(std::span(host).subspan(offsets[plane], bytes[plane]), expert % rig.ranks(),
                           expert / rig.ranks() * bytes[plane]);
    }
  }
}

Matrix TestMatrix::on(int rank) const {
  std::byte* start = planes_[0].on(rank);
  if (!format_.is_quantized()) {
    const auto* data = reinterpret_cast<const Bf16*>(start);
    return shape_.by_columns ? Matrix{data, shape_.columns, shape_.rows, shape_.rows}
                             : Matrix{data + shape_.first_column, shape_.rows, shape_.columns, stride_};
  }
  const auto offset = [&](int plane) { return static_cast<std::size_t>(planes_[plane].on(rank) - start); };
  return {.rows = shape_.rows,
          .columns = shape_.columns,
          .packed = view_of(packing_.at(start, {0, offset(1), offset(2)}), shape_)};
}

Inputs varied_inputs(int columns, int kinds, bool exact) {
  Floats values(std::size_t{1} * kinds * columns);
  for (int i = 0; i < std::ssize(values); ++i) {
    const float drawn = kLargestE4m3 * ((2.0F * random_unit(columns, i)) - 1.0F);
    const bool is_largest = i % kBand == random_below(kBand, 1, i / kBand);
    const float code = std::copysign(is_largest ? kLargestE4m3 : from_e4m3(to_e4m3(drawn)), sign_of_exact(i % columns));
    values[i] = std::ldexp(exact ? code : to_float(to_bf16(0.9F * drawn)), -7 - random_below(3, 2, i / kBand));
  }
  return Inputs(Tensor(std::move(values), columns));
}

Dimensions QuantizedTest::dimensions_for(std::span<const Format> formats, int hidden, int ranks) {
  Dimensions dimensions = small_dimensions(ranks);
  dimensions.hidden = hidden;
  dimensions.fp8_inputs = std::ranges::any_of(formats, &Format::fp8_inputs);
  return dimensions;
}

void QuantizedTest::for_each_format(std::span<const Format> formats,
                                    const std::function<void(const Format&, bool)>& run) {
  for (const Format& format : formats) {
    SCOPED_TRACE(name_of(format));
    run(format, false);
    if (format.fp8_inputs) {
      SCOPED_TRACE("with exact inputs");
      run(format, true);
    }
  }
}

Floats rows_of_kinds(const std::vector<Floats>& outputs, const Indices& kinds) {
  const Floats nans(outputs[0].size(), to_float(kNan));
  Floats rows;
  rows.reserve(kinds.size() * nans.size());
  for (const int kind : kinds) {
    const Floats& row = kind >= 0 ? outputs[kind] : nans;
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

}  // namespace moebius
