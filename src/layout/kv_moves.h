// The copies that take one layer's KV to the other layout. They are the same for every layer.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "base/error.h"
#include "base/limits.h"
#include "layout/deployment.h"
#include "layout/plans.h"

namespace moebius {

// The most blocks that one rank can have to send.
inline std::size_t max_kv_sends(const Sharding& sharding, const Capacity& capacity) {
  return capacity.switches() ? static_cast<std::size_t>(capacity.ep_pages) * sharding.ranks * sharding.tp_kv_heads : 0;
}

// Calls send(source block, target rank, target block) for each block that `rank` sends. A block is one head of one
// page, numbered within a layer.
template <typename Send>
void for_each_kv_send(const Deployment& deployment, std::span<const PagePair> moves, Layout to, int rank, Send send) {
  // Copies, and nothing divided in the loop: a large switch has hundreds of thousands of moves.
  const Sharding sharding = deployment.sharding;
  const Capacity capacity = deployment.capacity;
  const int kv_heads = deployment.model.kv_heads;
  std::array<int, kMaxRanks> first_heads{};
  for (int peer = 0; peer < sharding.ranks; ++peer) {
    first_heads[peer] = sharding.kv_heads_of(peer).first;
  }
  check(std::has_single_bit(static_cast<unsigned>(sharding.kv_replicas)), "a head's replicas are a power of two");
  const auto turn_of = [&](unsigned number) { return number & (sharding.kv_replicas - 1U); };
  const auto send_heads = [&](int source, int target_rank, int target) {
    for (int head = 0; head < sharding.tp_kv_heads; ++head) {
      send(source + head, target_rank, target + head);
    }
  };

  for (const PagePair move : moves) {
    check(move.tp_page >= 0 && move.tp_page < capacity.tp_pages && move.ep_page >= 0 &&
              move.ep_page < capacity.ep_pages && move.owner >= 0 && move.owner < capacity.ranks,
          "a switch moves pages that exist");
    const int tp_block = move.tp_page * sharding.tp_kv_heads;
    const int ep_block = move.ep_page * kv_heads;
    if (to == Layout::kEp) {
      // Of a head's replicas, the owner sends if it is one, which saves a trip; otherwise they take turns.
      if (first_heads[move.owner] == first_heads[rank] ? rank == move.owner : turn_of(rank) == turn_of(move.ep_page)) {
        send_heads(tp_block, move.owner, ep_block + first_heads[rank]);
      }
    } else if (move.owner == rank) {
      // Each rank starts with a different peer, so that no link is everybody's first.
      for (int i = rank; i < rank + sharding.ranks; ++i) {
        const int peer = i < sharding.ranks ? i : i - sharding.ranks;
        send_heads(ep_block + first_heads[peer], peer, tp_block);
      }
    }
  }
}

}  // namespace moebius
