#include "network/broadcast_plan.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/numbers.h"

namespace moebius {
namespace {

constexpr std::uint64_t kPackedAlignment = 16;
constexpr std::uint64_t kChunkAlignment = 256;
constexpr std::uint64_t kMostBroadcastBytes = std::uint64_t{1} << 44U;
constexpr std::uint64_t kMostChunks = std::uint64_t{1} << 20U;
// A carried part moves in pieces that do not overlap their targets. If it would take more, it stays where it is.
constexpr std::uint64_t kMostCarriedPieces = 16;

// Where all would lie in an endless buffer.
struct ChunkStream {
  std::vector<Extent> tensors;
  std::vector<Extent> chunks;
  [[nodiscard]] std::uint64_t end() const { return chunks.empty() ? 0 : chunks.back().end(); }
};

ChunkStream pack_whole(std::span<const std::uint64_t> tensor_bytes, std::uint64_t chunk_bytes) {
  ChunkStream stream;
  for (const std::uint64_t bytes : tensor_bytes) {
    if (bytes > 0 && (stream.chunks.empty() || stream.chunks.back().bytes > chunk_bytes)) {
      stream.chunks.push_back({round_up(stream.end(), kChunkAlignment), 0});
    }
    stream.tensors.push_back({stream.end(), bytes});
    if (bytes > 0) {
      stream.chunks.back().bytes += bytes;
    }
  }
  return stream;
}

// The padding at the end of a chunk is not sent.
ChunkStream pack_split(std::span<const std::uint64_t> tensor_bytes, std::uint64_t capacity) {
  ChunkStream stream;
  for (const std::uint64_t bytes : tensor_bytes) {
    const Extent tensor{bytes == 0 ? stream.end() : round_up(stream.end(), kPackedAlignment), bytes};
    stream.tensors.push_back(tensor);
    for (std::uint64_t at = tensor.offset; at < tensor.end(); at = stream.end()) {
      if (at % capacity == 0) {
        stream.chunks.push_back({at, 0});
      }
      stream.chunks.back().bytes = std::min(capacity, tensor.end() - stream.chunks.back().offset);
    }
  }
  return stream;
}

ChunkStream pack_chunks(std::span<const std::uint64_t> tensor_bytes, ChunkRule packing) {
  std::uint64_t total = 0;
  for (const std::uint64_t bytes : tensor_bytes) {
    if (bytes > kMostBroadcastBytes - total) {
      throw Error(std::format("the tensors have more than {} TiB", kMostBroadcastBytes >> 40U));
    }
    total += bytes;
  }
  if (!packing.splits) {
    return pack_whole(tensor_bytes, packing.chunk_bytes);
  }
  const std::uint64_t capacity = packing.chunk_bytes / kPackedAlignment * kPackedAlignment;
  if (capacity == 0 || total / capacity > kMostChunks) {
    throw Error(std::format("chunks of {} bytes are too small for tensors of {} bytes", packing.chunk_bytes, total));
  }
  return pack_split(tensor_bytes, capacity);
}

}  // namespace

BroadcastPlan plan_broadcasts(std::span<const std::uint64_t> tensor_bytes, ChunkRule packing,
                              std::uint64_t window_bytes) {
  const auto [tensors, chunks] = pack_chunks(tensor_bytes, packing);
  BroadcastPlan plan;
  std::uint64_t base = 0;      // where in the stream the buffer starts
  std::uint64_t received = 0;  // and where what has come ends
  auto chunk = chunks.begin();
  for (auto tensor = tensors.begin(); tensor != tensors.end();) {
    Reception& reception = plan.receptions.emplace_back();
    if (tensor->offset >= received) {
      base = tensor->offset;
    } else if (const Extent part{tensor->offset - base, received - tensor->offset};
               part.offset * kMostCarriedPieces >= part.bytes) {
      reception.carried = part;
      base = tensor->offset;
    }
    do {
      if (chunk != chunks.end()) {
        reception.broadcasts.push_back({chunk->offset - base, chunk->bytes});
        received = chunk++->end();
      }
      for (; tensor != tensors.end() && tensor->end() <= received; ++tensor) {
        reception.tensor_offsets.push_back(tensor->offset - base);
      }
    } while (chunk != chunks.end() && (reception.tensor_offsets.empty() || chunk->end() - base <= window_bytes));
    plan.buffer_bytes = std::max(plan.buffer_bytes, received - base);
  }
  return plan;
}

}  // namespace moebius
