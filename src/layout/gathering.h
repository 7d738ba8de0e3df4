// The weights of which a rank keeps only its TP share, to leave TP more KV. While a layer is in EP, whole copies of
// them lie in that layer's part of the cache, gathered from all ranks' shares. A switch sees them as blocks of no
// format.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "base/numbers.h"
#include "base/packed_matrix.h"
#include "model/spec.h"
#include "model/tensors.h"

namespace moebius {

struct Sharding;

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

  bool operator==(const GatherShape&) const = default;

  // The most that one rank sends, or receives.
  [[nodiscard]] std::size_t most_blocks() const { return pieces.size() * pieces[0].lines * pieces[0].length; }
  // Ranks that have the same piece each keep their own, and take turns to supply the others.
  [[nodiscard]] bool sends(int from, int to) const {
    const auto first = std::ranges::find(pieces, pieces[from]) - pieces.begin();
    return from == (pieces[to] == pieces[from] ? to : first + (to % std::ranges::count(pieces, pieces[from])));
  }

  // Calls send(source block, target rank, target block) for each block of rank `from`.
  template <typename Send>
  void for_each_send(int from, const Send& send) const {
    const Piece piece = pieces[from];
    const auto ranks = static_cast<int>(pieces.size());
    for (int step = 0; step < ranks; ++step) {
      const int to = (from + step) % ranks;
      const int blocks = sends(from, to) ? piece.lines * piece.length : 0;
      for (int block = 0; block < blocks; ++block) {
        const int line = block / piece.length;
        const int place = block % piece.length;
        send((line * piece.stride) + place, to, piece.first + (line * stride) + place);
      }
    }
  }
};

struct GatheredTensor {
  static constexpr int kNoPlane = -1;

  Role role = Role::kQuery;
  std::array<int, kPlanes> shapes{kNoPlane, kNoPlane, kNoPlane};
  std::array<std::size_t, kPlanes> offsets{};  // of the whole copy, in its layer's room
};

// Empty if every rank keeps these weights whole.
struct Gathering {
  static constexpr std::size_t kAlignment = 1024;

  std::vector<GatherShape> shapes;
  std::vector<std::vector<GatheredTensor>> layers;
  std::vector<std::size_t> rooms;  // [mixer]: the bytes that each of its layers takes from the cache in EP

  [[nodiscard]] bool empty() const { return shapes.empty(); }
  [[nodiscard]] std::size_t room_bytes(std::size_t mixer) const { return empty() ? 0 : rooms[mixer]; }
  // Null if it is not gathered.
  [[nodiscard]] const GatheredTensor* find(Role role, int layer) const;
  // Of all shapes together.
  [[nodiscard]] std::size_t most_blocks() const;
  // To other ranks, when these layers go to EP.
  [[nodiscard]] std::size_t bytes_sent(int rank, Range moved) const;
};

Gathering plan_gathering(const ModelSpec& model, const Sharding& sharding);

}  // namespace moebius
