// The copies that take one layer's pages or states to the other layout. They are the same for every layer of a group.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "base/error.h"
#include "base/limits.h"
#include "base/random.h"
#include "layout/cache_map.h"
#include "layout/plans.h"

namespace moebius {

// The most blocks that one rank can have to send or receive.
inline std::size_t max_kv_sends(const CacheGroup& group, int ranks) {
  const std::size_t entries = group.tp_entries > 0 ? group.ep_entries : 0;
  return entries * ranks * group.split.cached_heads_of(0).count;
}

// In all groups together.
inline std::size_t max_kv_sends(const CacheMap& cache, int ranks) {
  std::size_t sends = 0;
  for (const CacheGroup& group : cache.groups()) {
    sends += max_kv_sends(group, ranks);
  }
  return sends;
}

inline std::span<const PagePair> moves_of(const SwitchPlan& plan, const CacheGroup& group) {
  return group.holds_states ? plan.state_moves : plan.moves;
}

// Calls send(source block, target rank, target block) for each block that `rank` sends. Blocks are numbered within a
// layer. Nodes have `node_ranks` ranks each.
template <typename Send>
void for_each_kv_send(const CacheGroup& cache_group, int ranks, std::span<const PagePair> moves, Layout to, int rank,
                      Send send, int node_ranks = kMaxRanks) {
  // Copies, and little divided in the loop: a large switch has hundreds of thousands of moves.
  const CacheGroup group = cache_group;
  const Range replicas = group.split.replicas_of(rank);
  std::array<Range, kMaxRanks> heads{};
  std::array<Range, kMaxRanks> near{};  // the replicas on each rank's node, if the count is positive
  for (int peer = 0; peer < ranks; ++peer) {
    heads[peer] = group.split.cached_heads_of(peer);
    const int node_first = peer - (peer % node_ranks);
    near[peer].first = std::max(replicas.first, node_first);
    near[peer].count = std::min(replicas.end(), node_first + node_ranks) - near[peer].first;
  }
  // Across the network, one replica sends a shared page for all its owners, so that it need cross only once.
  const auto has_turn = [&](const PagePair& move) {
    const Range senders = near[move.owner];
    return replicas.count == 1 ||
           rank == (senders.count > 0
                        ? senders.first + (move.ep_page % senders.count)
                        : replicas.first + static_cast<int>(random_bits(0, move.tp_page) % replicas.count));
  };
  const auto send_heads = [&](int count, int source, int target_rank, int target) {
    for (int head = 0; head < count; ++head) {
      send(source + head, target_rank, target + head);
    }
  };

  for (const PagePair move : moves) {
    check(move.tp_page >= 0 && move.tp_page < group.tp_entries && move.ep_page >= 0 &&
              move.ep_page < group.ep_entries && move.owner >= 0 && move.owner < ranks,
          "a switch moves pages and states that exist");
    const int ep_block = move.ep_page * group.heads;
    if (to == Layout::kEp) {
      // Of a head's replicas, the owner sends if it is one, which saves a trip; otherwise they take turns.
      const Range own = heads[rank];
      if (heads[move.owner].first == own.first ? rank == move.owner : has_turn(move)) {
        send_heads(own.count, move.tp_page * own.count, move.owner, ep_block + own.first);
      }
    } else if (move.owner == rank) {
      // Each rank starts with a different peer, so that no link is everybody's first.
      for (int i = rank; i < rank + ranks; ++i) {
        const int peer = i < ranks ? i : i - ranks;
        send_heads(heads[peer].count, ep_block + heads[peer].first, peer, move.tp_page * heads[peer].count);
      }
    }
  }
}

}  // namespace moebius
