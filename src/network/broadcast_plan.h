// Which broadcasts a trainer makes to send a list of tensors, and how to take them through a buffer of bounded size.
// Nothing on the wire says so: both sides work it out from the list, and must come to the same sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace moebius {

// A broadcast carries one chunk.
struct ChunkRule {
  // Whole tensors follow each other without gaps, and a chunk ends after the one that takes it past this size.
  std::uint64_t chunk_bytes = 0;
  // Instead, tensors start at multiples of 16 bytes, and are cut where a chunk has reached that size.
  bool splits = false;
};

inline constexpr ChunkRule kEachTensorAlone{};
inline constexpr ChunkRule kAllTensorsTogether{std::numeric_limits<std::uint64_t>::max()};

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  [[nodiscard]] std::uint64_t end() const { return offset + bytes; }
};

// One filling of the buffer.
struct Reception {
  Extent carried;  // the start of a tensor that the last one left unfinished, which first moves to the front
  std::vector<Extent> broadcasts;
  std::vector<std::uint64_t> tensor_offsets;  // of the list's next tensors, which are whole afterwards
};

struct BroadcastPlan {
  std::uint64_t buffer_bytes = 0;
  std::vector<Reception> receptions;
};

// A reception is longer than `window_bytes` only if it must be, to finish one tensor. Throws an Error if there would be
// absurdly many bytes or broadcasts.
BroadcastPlan plan_broadcasts(std::span<const std::uint64_t> tensor_bytes, ChunkRule packing,
                              std::uint64_t window_bytes);

}  // namespace moebius
