// How a quantized matrix lies in memory, on every back end.
//
// It has up to three planes: codes, group scales and row scales. A plane is a grid, with one entry for each band of
// rows and each run of columns. Any whole bands and runs are therefore a matrix again, with the same strides, which is
// what TP's slices are. An entry of codes is 16 bytes of each of the band's rows, one row after another.
//
// Where a slice starts inside one of the checkpoint's groups, runs are shorter than groups and repeat their scales.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "base/number_format.h"
#include "base/numbers.h"

namespace moebius {

inline constexpr int kPlanes = 3;
inline constexpr int kPieceBytes = 16;  // of one row, in an entry of codes
inline constexpr int kLongestRun = 128;

// Strides are in bytes.
struct Plane {
  std::byte* data = nullptr;  // null if the format has no such plane
  int band_stride = 0;
  int run_stride = 0;
  int run = 0;                      // columns
  std::uint32_t expert_stride = 0;  // among experts, from one to the next

  [[nodiscard]] constexpr std::byte* entry(int band, int run_index, int expert = 0) const {
    return data + (std::int64_t{expert_stride} * expert) + (std::int64_t{band_stride} * band) +
           (std::int64_t{run_stride} * run_index);
  }
};

struct Packed {
  Format format;
  Plane codes;
  Plane scales;  // its run is 32, 64 or 128 even where it has no data; FP8 activations are grouped likewise
  Plane row_scales;
};

// A Packed that has no place yet, and the bytes that each of its planes needs.
struct Packing {
  Packed packed;
  std::array<std::size_t, kPlanes> bytes{};

  [[nodiscard]] constexpr Packed at(std::byte* base, const std::array<std::size_t, kPlanes>& offsets) const {
    Packed placed = packed;
    for (int i = 0; Plane* plane : {&placed.codes, &placed.scales, &placed.row_scales}) {
      plane->data = bytes[i] > 0 ? base + offsets[i] : nullptr;
      ++i;
    }
    return placed;
  }
};

// The most columns that are sure to share a scale, counting from any multiple of `first_column`.
constexpr int run_from(const Format& format, int first_column) {
  return traits_of(format.encoding).scale_bytes == 0
             ? kLongestRun
             : std::max(std::gcd(std::gcd(kLongestRun, format.group), first_column), kBand);
}

// Slices of columns may start at multiples of `cut`, or with 0 at none. Slices of rows are contiguous in each plane,
// or, if `by_columns`, slices of columns are; either way their sizes are multiples of 32 bytes.
constexpr Packing pack_matrix(const Format& format, int rows, int columns, int cut = 0, bool by_columns = false) {
  const EncodingTraits traits = traits_of(format.encoding);
  const int bands = ceil_div(rows, kBand);
  const int width = round_up(columns, kBand);
  const auto lay = [&](Plane& plane, int run, int entry_bytes) {
    const int runs = ceil_div(width, run);
    const int line_bytes = round_up((by_columns ? bands : runs) * entry_bytes, 32);
    const std::size_t bytes = std::size_t{1} * line_bytes * (by_columns ? runs : bands);
    plane = {.band_stride = by_columns ? entry_bytes : line_bytes,
             .run_stride = by_columns ? line_bytes : entry_bytes,
             .run = run,
             .expert_stride = static_cast<std::uint32_t>(bytes)};
    return bytes;
  };
  Packing packing{.packed = {.format = format}};
  packing.bytes = {lay(packing.packed.codes, 8 * kPieceBytes / traits.bits, kBand * kPieceBytes),
                   lay(packing.packed.scales, run_from(format, cut), traits.scale_bytes),
                   lay(packing.packed.row_scales, by_columns && cut > 0 ? cut : width, traits.row_scale_bytes)};
  return packing;
}

// What lies from a row and a column on, both multiples of kBand.
constexpr Packed packed_from(Packed packed, int row, int column, int expert = 0) {
  for (Plane* plane : {&packed.codes, &packed.scales, &packed.row_scales}) {
    if (plane->data != nullptr) {
      plane->data = plane->entry(row / kBand, column / plane->run, expert);
    }
  }
  return packed;
}

// For reading only: skips repeated scales, given where the matrix starts among the checkpoint's columns.
constexpr Packed without_repeats(Packed packed, int first_column) {
  const int run = run_from(packed.format, first_column);
  packed.scales.run_stride *= run / packed.scales.run;
  packed.scales.run = run;
  return packed;
}

// On average, with its scales.
constexpr double bytes_per_weight(const Format& format, int columns) {
  const EncodingTraits traits = traits_of(format.encoding);
  return (traits.bits / 8.0) + (1.0 * traits.scale_bytes / (kBand * run_from(format, 0))) +
         (1.0 * traits.row_scale_bytes / kBand / columns);
}

}  // namespace moebius
