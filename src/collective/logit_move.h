// How a rank's columns of logits reach each row's owner: first to the owner's node, and then within it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/topology.h"
#include "device/operands.h"

namespace moebius {

// One stage of a round, which takes the rows whose index at their owner is among `indices`. A piece is one rank's
// columns of one row.
struct LogitMove {
  enum class Stage : std::uint8_t {
    kByNode,   // from the shard to [node][node_ranks * indices.count] pieces, without gaps. Not with one node.
    kByOwner,  // from each node's pieces, or the shard, to [owner of this node][indices.count][node] pieces
    kWhole,    // from those of each rank of the node, to this rank's rows
  };

  struct Piece {
    const float* source = nullptr;  // null if there is nothing to copy
    float* target = nullptr;
  };

  Topology topology;
  int rank = 0;
  int columns = 0;
  const Owner* owners = nullptr;  // [rows]
  int rows = 0;
  Range indices;

  Stage stage = Stage::kByNode;
  std::array<const float*, kMaxRanks> sources{};
  float* target = nullptr;

  [[nodiscard]] constexpr int pieces_per_row() const {
    if (stage == Stage::kByNode) {
      return 1;
    }
    return stage == Stage::kByOwner ? topology.nodes() : topology.ranks;
  }

  // Negative for a row of another round, or of padding.
  [[nodiscard]] constexpr int node_of(int row) const {
    const Owner owner = owners[row];
    return owner.rank >= 0 && owner.index >= indices.first && owner.index < indices.end() ? topology.node_of(owner.rank)
                                                                                          : -1;
  }

  [[nodiscard]] constexpr bool needs_earlier_rows() const { return stage != Stage::kWhole && topology.nodes() > 1; }

  // `earlier` is how many rows before this one have the same node_of(), if that is needed.
  [[nodiscard]] constexpr Piece piece(int row, int index, int earlier) const {
    const int node = node_of(row);
    if (node < 0) {
      return {};
    }
    const Owner owner = owners[row];
    const int nodes = topology.nodes();
    const int members = topology.node_ranks;
    const int place = owner.index - indices.first;
    const std::ptrdiff_t size = columns;
    if (stage == Stage::kByNode) {
      return {sources[0] + (size * row), target + (size * ((node * members * indices.count) + earlier))};
    }
    if (stage == Stage::kByOwner && node == topology.node_of(rank)) {
      return {sources[index] + (size * (nodes == 1 ? row : earlier)),
              target + (size * (((((owner.rank % members) * indices.count) + place) * nodes) + index))};
    }
    if (stage == Stage::kWhole && owner.rank == rank) {
      return {sources[index % members] + (size * ((place * nodes) + (index / members))),
              target + (size * ((owner.index * topology.ranks) + index))};
    }
    return {};
  }
};

}  // namespace moebius
