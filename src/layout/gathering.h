// The matrices that trade places with KV. They lie in a room at the start of their layer's position in the cache: in TP
// a rank's share of them, and in EP all of them. A switch sees them as blocks of no format.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "base/packed_matrix.h"
#include "layout/layout.h"
#include "model/spec.h"
#include "model/tensors.h"

namespace moebius {

struct Sharding;

using PlaneOffsets = std::array<std::size_t, kPlanes>;

// How the ranks' shares of one plane of a tensor make up the whole. Places and lengths are in blocks.
struct GatherShape {
  struct Piece {
    int first = 0;  // in the whole
    int lines = 0;
    int length = 0;  // of a line
    int stride = 0;  // in the share

    bool operator==(const Piece&) const = default;
  };

  std::size_t block_bytes = 0;
  int stride = 0;             // in the whole
  std::vector<Piece> pieces;  // [rank]; neighbours may have the same, and none is larger than the first
  int suppliers = 0;          // the later ranks have a place for their piece, but nothing is loaded into it

  bool operator==(const GatherShape&) const = default;

  // The most that one rank sends, or receives, in both directions together.
  [[nodiscard]] std::size_t most_blocks() const { return (pieces.size() + 1) * pieces[0].lines * pieces[0].length; }
  // Every `step`-th block of a piece from `first` on, up to `end`.
  struct Turns {
    int first = 0;
    int end = 0;
    int step = 1;
  };
  // Ranks that have the same piece each keep their own, and take turns to supply the others. They do so by block, so
  // that a block has one source, and need cross to another node only once.
  [[nodiscard]] Turns sent(Layout layout, int from, int to) const;

  // Calls send(source block, target rank, target block) for each block of rank `from`. Going to TP, a rank only copies
  // its own piece out of the whole.
  template <typename Send>
  void for_each_send(Layout layout, int from, const Send& send) const {
    const Piece piece = pieces[from];
    const auto ranks = static_cast<int>(pieces.size());
    const bool to_ep = layout == Layout::kEp;
    for (int step = 0; step < ranks; ++step) {
      const int to = (from + step) % ranks;
      const Turns turns = sent(layout, from, to);
      for (int block = turns.first; block < turns.end; block += turns.step) {
        const int line = block / piece.length;
        const int in_share = (line * piece.stride) + (block % piece.length);
        const int in_whole = piece.first + (line * stride) + (block % piece.length);
        send(to_ep ? in_share : in_whole, to, to_ep ? in_whole : in_share);
      }
    }
  }
};

struct GatheredTensor {
  static constexpr int kNoPlane = -1;

  Role role = Role::kQuery;
  std::array<int, kPlanes> shapes{kNoPlane, kNoPlane, kNoPlane};
  std::array<PlaneOffsets, kLayouts.size()> offsets{};  // in its layer's room
};

// Empty if every rank keeps these weights whole.
struct Gathering {
  static constexpr std::size_t kAlignment = 1024;

  std::vector<GatherShape> shapes;
  std::vector<std::vector<GatheredTensor>> layers;
  std::vector<std::array<std::size_t, kLayouts.size()>> rooms;  // [mixer]: the bytes that each of its layers needs

  [[nodiscard]] bool empty() const { return shapes.empty(); }
  [[nodiscard]] std::size_t room_bytes(std::size_t mixer, Layout layout) const {
    return empty() ? 0 : rooms[mixer][static_cast<std::size_t>(layout)];
  }
  [[nodiscard]] std::span<const GatheredTensor> of(int layer) const {
    return empty() ? std::span<const GatheredTensor>() : layers[layer];
  }
  // Null if it is not gathered.
  [[nodiscard]] const GatheredTensor* find(Role role, int layer) const;
  // Of all shapes together.
  [[nodiscard]] std::size_t most_blocks() const;
  // To other ranks, when these layers go to EP.
  [[nodiscard]] std::size_t bytes_sent(int rank, Range moved) const;
};

Gathering plan_gathering(const ModelSpec& model, const Sharding& sharding);

}  // namespace moebius
