#include "model/quantized/repack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/packed_values.h"

namespace moebius {
namespace {

constexpr int kRowWords = kPieceBytes / 4;
constexpr int kEntryWords = kBand * kRowWords;
using CodeWords = std::array<std::uint32_t, kEntryWords>;

// Copies an entry's worth of codes, from a line and a byte of it on. What lies outside the piece is zero.
template <std::size_t kLineBytes>
void gather_codes(const QuantizedPiece& piece, int line, int all_lines, std::size_t byte, CodeWords& words) {
  constexpr int kLines = sizeof(CodeWords) / kLineBytes;
  const std::byte* source = piece.codes + (line * piece.line_bytes) + byte;
  auto* target = reinterpret_cast<std::byte*>(words.data());
  if (line + kLines <= all_lines && byte + kLineBytes <= piece.line_bytes) {
    for (int i = 0; i < kLines; ++i) {
      std::memcpy(target + (i * kLineBytes), source + (i * piece.line_bytes), kLineBytes);
    }
    return;
  }
  words.fill(0);
  for (int i = 0; i < std::min(kLines, all_lines - line) && byte < piece.line_bytes; ++i) {
    std::memcpy(target + (i * kLineBytes), source + (i * piece.line_bytes),
                std::min(kLineBytes, piece.line_bytes - byte));
  }
}

// Trades the bits of `high` under `mask << shift` for those of `low` under `mask`. The two may be one word.
constexpr void trade_bits(std::uint32_t& high, std::uint32_t& low, unsigned shift, std::uint32_t mask) {
  const std::uint32_t difference = ((high >> shift) ^ low) & mask;
  low ^= difference;
  high ^= difference << shift;
}

// From nibbles in the order of their columns to that of nibble_shift.
constexpr std::uint32_t part_even_from_odd(std::uint32_t word) {
  trade_bits(word, word, 4, 0x00F000F0U);
  trade_bits(word, word, 8, 0x0000FF00U);
  return word;
}

// AWQ's word has eight rows of a column, in the order that ours has eight columns of a row. So each square of 8 x 8
// nibbles is transposed, all 16 of them side by side.
CodeWords transpose_nibbles(const CodeWords& stored) {
  constexpr int kSquares = kEntryWords / 8;
  std::array<std::array<std::uint32_t, kSquares>, 8> lines;
  for (int i = 0; i < 8; ++i) {
    for (int square = 0; square < kSquares; ++square) {
      lines[nibble_shift(i) / 4][square] = stored[(((square % kRowWords * 8) + i) * 4) + (square / kRowWords)];
    }
  }
  const auto trade = [&](int distance, std::uint32_t mask) {
    for (int first = 0; first < 8; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        for (int square = 0; square < kSquares; ++square) {
          trade_bits(lines[i][square], lines[i + distance][square], 4 * distance, mask);
        }
      }
    }
  };
  trade(4, 0x0000FFFFU);
  trade(2, 0x00FF00FFU);
  trade(1, 0x0F0F0F0FU);
  CodeWords words;
  for (int row = 0; row < kBand; ++row) {
    std::copy_n(&lines[nibble_shift(row % 8) / 4][row / 8 * kRowWords], kRowWords, &words[row * kRowWords]);
  }
  return words;
}

// `row` and `column` count from the piece's first.
void repack_entry(const QuantizedPiece& piece, int row, int column, std::byte* entry) {
  CodeWords words;
  if (piece.order == CodeOrder::kBytes) {
    gather_codes<kPieceBytes>(piece, row, piece.rows.count, column, words);
  } else if (piece.order == CodeOrder::kAwqWords) {
    gather_codes<kBand / 2>(piece, column, piece.columns.count, row / 2, words);
    words = transpose_nibbles(words);
  } else if (piece.order == CodeOrder::kGptqWords) {
    CodeWords stored;
    gather_codes<kBand * 4>(piece, column / 8, ceil_div(piece.columns.count, 8), row * 4, stored);
    for (int i = 0; i < kBand; ++i) {
      for (int word = 0; word < kRowWords; ++word) {
        words[(i * kRowWords) + word] = part_even_from_odd(stored[(word * kBand) + i]);
      }
    }
  } else {
    gather_codes<kPieceBytes>(piece, row, piece.rows.count, column / 2, words);
    std::ranges::transform(words, words.begin(), [](std::uint32_t word) { return part_even_from_odd(word); });
  }
  std::memcpy(entry, words.data(), sizeof(words));
}

// Calls `visit` with each entry of a plane, and the matrix's row and column where that starts. It goes through tiles of
// entries, so that a line of the cache is used up soon after it is fetched, whichever way the codes lie.
void for_each_entry(const Plane& plane, Range rows, Range columns, const auto& visit) {
  constexpr int kTileBands = 4;
  const int bands = plane.data == nullptr ? 0 : ceil_div(rows.count, kBand);
  const int runs = ceil_div(columns.count, plane.run);
  for (int first = 0; first < bands; first += kTileBands) {
    for (int run = 0; run < runs; ++run) {
      for (int band = first; band < std::min(first + kTileBands, bands); ++band) {
        visit(plane.entry(band, run), rows.first + (band * kBand), columns.first + (run * plane.run));
      }
    }
  }
}

// With the encoding a constant, store_scale comes down to a conversion and a store.
template <Encoding kEncoding>
void repack_scales(const QuantizedPiece& piece, Range rows, Range columns, const Plane& plane) {
  constexpr int kHalf = kBand / 2;
  for_each_entry(plane, rows, columns, [&](std::byte* entry, int row, int column) {
    const int count = kEncoding == Encoding::kFp8Block ? 1 : std::min(kBand, rows.end() - row);
    const int halves = kEncoding == Encoding::kNvfp4 && column + kHalf < columns.end() ? 2 : 1;
    for (int half = 0; half < halves; ++half) {
      std::array<GroupScale, kBand> groups{};
      for (std::size_t cell = piece.cell_of(row, column + (half * kHalf)); GroupScale& group : groups) {
        const bool is_real = &group < groups.data() + count;
        group.scale = is_real ? piece.scales[cell] : 0.0F;
        group.zero = kEncoding == Encoding::kInt4Wide && is_real && !piece.zeros.empty() ? piece.zeros[cell] : 8;
        cell += piece.row_step;
      }
      const Packed one{.format = {kEncoding}, .scales = {.data = entry, .run = kBand}};
      for (int i = 0; i < (kEncoding == Encoding::kFp8Block ? 1 : kBand); ++i) {
        store_scale(one, i, half * kHalf, groups[i]);
      }
    }
  });
}

void repack_row_scales(const QuantizedPiece& piece, Range rows, Range columns, const Plane& plane) {
  const Encoding encoding = piece.format.encoding;
  for_each_entry(plane, rows, columns, [&](std::byte* entry, int row, int column) {
    const Packed one{.format = piece.format, .row_scales = {.data = entry, .run = kBand}};
    for (int i = 0; i < (encoding == Encoding::kFp8Channel ? std::min(kBand, rows.end() - row) : 1); ++i) {
      row_scale(one, i) = encoding == Encoding::kNvfp4 ? piece.global : piece.scales[piece.cell_of(row + i, column)];
    }
  });
}

}  // namespace

void repack(const QuantizedPiece& piece, Range rows, Range columns, const Packed& target) {
  for_each_entry(target.codes, rows, columns, [&](std::byte* entry, int row, int column) {
    repack_entry(piece, row - piece.rows.first, column - piece.columns.first, entry);
  });
  repack_row_scales(piece, rows, columns, target.row_scales);
  switch (piece.format.encoding) {
    case Encoding::kFp8Block:
      return repack_scales<Encoding::kFp8Block>(piece, rows, columns, target.scales);
    case Encoding::kMxfp4:
      return repack_scales<Encoding::kMxfp4>(piece, rows, columns, target.scales);
    case Encoding::kNvfp4:
      return repack_scales<Encoding::kNvfp4>(piece, rows, columns, target.scales);
    case Encoding::kInt4:
      return repack_scales<Encoding::kInt4>(piece, rows, columns, target.scales);
    case Encoding::kInt4Fp16:
      return repack_scales<Encoding::kInt4Fp16>(piece, rows, columns, target.scales);
    case Encoding::kInt4Wide:
      return repack_scales<Encoding::kInt4Wide>(piece, rows, columns, target.scales);
    default:
      return;
  }
}

}  // namespace moebius
