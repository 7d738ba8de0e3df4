#include "runtime/loader.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <ranges>
#include <span>
#include <vector>

#include "base/error.h"
#include "layout/placement.h"
#include "runtime/host_array.h"

namespace moebius {
namespace {

// Network storage wants many long requests at once. Each reader holds two buffers of this size.
constexpr std::size_t kReadBytes = std::size_t{16} << 20U;
constexpr std::size_t kReaders = 16;
constexpr std::string_view kJob = "Loading weights";

// Some rows of a tensor, and the bytes of its file that hold them.
struct Piece {
  const StoredTensor* stored = nullptr;
  Range rows;
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
};

// Pieces that follow one another in a file.
struct Read {
  std::vector<Piece> pieces;
  std::size_t bytes = 0;

  [[nodiscard]] bool can_take(const Piece& next) const {
    const Piece& first = pieces.front();
    return first.stored->file == next.stored->file && first.offset + bytes == next.offset &&
           bytes + next.bytes <= kReadBytes;
  }
};

// Cuts large tensors up and joins small ones. A transposed one stays whole, since its rows are not together.
std::vector<Read> plan_reads(const Checkpoint& checkpoint, const Deployment& deployment, Layout layout, Range ranks) {
  const auto is_needed = [&](const Piece& piece) {
    return std::ranges::any_of(std::views::iota(ranks.first, ranks.end()), [&](int rank) {
      const Range held = place_tensor(deployment, piece.stored->tensor, rank, layout).share.rows;
      return std::max(held.first, piece.rows.first) < std::min(held.end(), piece.rows.end());
    });
  };
  std::vector<Read> reads;
  for (const StoredTensor& stored : checkpoint.tensors()) {
    const int rows = stored.tensor.rows;
    const std::size_t row_bytes = stored.tensor.columns * element_bytes(stored.dtype);
    const int step = stored.transposed ? rows : static_cast<int>(kReadBytes / row_bytes);
    for (int first = 0; first < rows; first += step) {
      const int count = std::min(step, rows - first);
      const Piece piece{&stored, {first, count}, stored.offset + (first * row_bytes), count * row_bytes};
      if (!is_needed(piece)) {
        continue;
      }
      if (reads.empty() || !reads.back().can_take(piece)) {
        reads.emplace_back();
      }
      reads.back().pieces.push_back(piece);
      reads.back().bytes += piece.bytes;
    }
  }
  return reads;
}

// `target` is [rows][columns]. Goes tile by tile, so that each cache line on either side is fetched once.
void transpose(const Bf16* source, Bf16* target, std::size_t rows, std::size_t columns) {
  constexpr std::size_t kTile = 32;
  std::array<std::array<Bf16, kTile>, kTile> tile;
  for (std::size_t column = 0; column < columns; column += kTile) {  // a hidden size: a multiple of the tile
    for (std::size_t row = 0; row < rows; row += kTile) {
      const std::size_t height = std::min(kTile, rows - row);
      for (std::size_t c = 0; c < kTile; ++c) {
        for (std::size_t r = 0; r < height; ++r) {
          tile[r][c] = source[((column + c) * rows) + row + r];
        }
      }
      for (std::size_t r = 0; r < height; ++r) {
        std::ranges::copy(tile[r], target + ((row + r) * columns) + column);
      }
    }
  }
}

// One thread's buffers: what was read, and room for the same elements rearranged.
class Reader {
 public:
  Reader(const Deployment& deployment, Layout layout, Backend& backend, std::size_t bytes)
      : deployment_(deployment), layout_(layout), backend_(backend), raw_(backend, bytes), spare_(backend, bytes / 2) {}

  // Even if it throws, no upload is left reading the buffers.
  void load(const Read& read) {
    try {
      start_uploads(read);
    } catch (const Error&) {
      wait_for_uploads();
      throw;
    }
    wait_for_uploads();
  }

 private:
  void start_uploads(const Read& read) {
    const Range ranks = backend_.local_ranks();
    const Piece& first = read.pieces.front();
    first.stored->file->read(first.offset, {raw_.data(), read.bytes});
    for (const Piece& piece : read.pieces) {
      const std::size_t start = piece.offset - first.offset;
      const std::span<const Bf16> converted = convert_to_bf16({&raw_[start], piece.bytes}, piece.stored->dtype);
      require_finite(*piece.stored, converted);
      const Bf16* values = converted.data();
      Bf16* spare = &spare_[start / sizeof(Bf16)];
      if (piece.stored->transposed) {
        transpose(values, spare, piece.rows.count, piece.stored->tensor.columns);
        values = spare;
      }
      for (int rank = ranks.first; rank < ranks.end(); ++rank) {
        upload(piece, values, spare, rank);
      }
    }
  }

  void wait_for_uploads() {
    for (int rank = backend_.local_ranks().first; rank < backend_.local_ranks().end(); ++rank) {
      backend_.device(rank).wait();
    }
  }

  void upload(const Piece& piece, const Bf16* values, Bf16* spare, int rank) {
    const Placement placement = place_tensor(deployment_, piece.stored->tensor, rank, layout_);
    const Share& share = placement.share;
    const int first_row = std::max(share.rows.first, piece.rows.first);
    const std::ptrdiff_t rows = std::min(share.rows.end(), piece.rows.end()) - first_row;
    if (rows <= 0 || share.columns.count == 0) {
      return;
    }
    const std::ptrdiff_t all_columns = piece.stored->tensor.columns;
    const std::ptrdiff_t columns = share.columns.count;
    const Bf16* source = values + ((first_row - piece.rows.first) * all_columns) + share.columns.first;
    if (columns < all_columns) {  // ranks' columns are then disjoint, and no such tensor is transposed
      Bf16* packed = spare + (share.columns.first * rows);
      for (std::ptrdiff_t row = 0; row < rows; ++row) {
        std::copy_n(source + (row * all_columns), columns, packed + (row * columns));
      }
      source = packed;
    }
    Device& device = backend_.device(rank);
    auto* target = reinterpret_cast<Bf16*>(&device.arena()[placement.offsets[0]]);
    const std::ptrdiff_t rows_at_once = placement.stride == columns ? rows : 1;  // padding stays zero
    for (std::ptrdiff_t row = 0; row < rows; row += rows_at_once) {
      device.upload(target + ((first_row - share.rows.first + row) * placement.stride), source + (row * columns),
                    rows_at_once * columns * sizeof(Bf16));
    }
  }

  const Deployment& deployment_;
  Layout layout_;
  Backend& backend_;
  HostArray<std::byte> raw_;
  HostArray<Bf16> spare_;
};

}  // namespace

void load_weights(const Checkpoint& checkpoint, const Deployment& deployment, Layout layout, Backend& backend,
                  const Progress& progress) {
  const std::vector<Read> reads = plan_reads(checkpoint, deployment, layout, backend.local_ranks());
  if (reads.empty()) {
    return;
  }
  std::uint64_t total_bytes = 0;
  std::size_t longest_bytes = 0;
  for (const Read& read : reads) {
    total_bytes += read.bytes;
    longest_bytes = std::max(longest_bytes, read.bytes);
  }
  // Huge experts mean fewer readers, not more memory.
  const std::size_t reader_count =
      std::clamp<std::size_t>(kReaders * kReadBytes / longest_bytes, 1, std::min(kReaders, reads.size()));
  std::deque<Reader> readers;
  for (std::size_t i = 0; i < reader_count; ++i) {
    readers.emplace_back(deployment, layout, backend, longest_bytes);
  }

  std::atomic<std::size_t> next = 0;
  std::mutex progress_mutex;
  std::uint64_t done_bytes = 0;
  const auto work = [&](Reader& reader) {
    try {
      for (std::size_t i = next++; i < reads.size(); i = next++) {
        reader.load(reads[i]);
        if (progress) {
          const std::scoped_lock lock(progress_mutex);
          done_bytes += reads[i].bytes;
          progress(kJob, done_bytes, total_bytes);
        }
      }
    } catch (...) {
      next = reads.size();  // stops the others
      throw;
    }
  };

  std::vector<std::future<void>> workers;
  workers.reserve(readers.size());
  for (Reader& reader : readers) {
    workers.push_back(std::async(std::launch::async, work, std::ref(reader)));
  }
  std::ranges::for_each(workers, &std::future<void>::wait);
  checkpoint.verify_unchanged();  // before the readers' errors, which a change would explain
  for (std::future<void>& worker : workers) {
    worker.get();
  }
}

}  // namespace moebius
