// How TP divides a mixer's heads, whatever the number of ranks. Rank 0 has the most of each kind.
#pragma once

#include "base/mixer.h"
#include "base/numbers.h"

namespace moebius {

// With at least as many KV heads as ranks, a rank has some of them and all their query heads. With fewer, neighbouring
// ranks each hold a copy of one, and divide its query heads.
class HeadSplit {
 public:
  constexpr HeadSplit(const Mixer& mixer, int ranks)
      : kv_heads_(mixer.kv_heads),
        group_(mixer.query_heads / mixer.kv_heads),
        ranks_(ranks),
        caches_by_query_head_(mixer.kind == Mixer::Kind::kDelta) {}

  [[nodiscard]] constexpr Range kv_heads_of(int rank) const {
    return ranks_ <= kv_heads_ ? part_of(kv_heads_, ranks_, rank)
                               : Range{ceil_div((rank + 1) * kv_heads_, ranks_) - 1, 1};
  }

  [[nodiscard]] constexpr Range query_heads_of(int rank) const {
    const Range kv_heads = kv_heads_of(rank);
    const Range holders = holders_with(rank);
    const Range part = part_of(kv_heads.count * group_, holders.count, rank - holders.first);
    return {(kv_heads.first * group_) + part.first, part.count};
  }

  // Those that have a block in each page or state.
  [[nodiscard]] constexpr Range cached_heads_of(int rank) const {
    return caches_by_query_head_ ? query_heads_of(rank) : kv_heads_of(rank);
  }
  // The ranks that have the same blocks.
  [[nodiscard]] constexpr Range replicas_of(int rank) const {
    return caches_by_query_head_ ? Range{rank, 1} : holders_with(rank);
  }

 private:
  static constexpr Range part_of(int total, int parts, int index) {
    const int first = ceil_div(total * index, parts);
    return {first, ceil_div(total * (index + 1), parts) - first};
  }

  [[nodiscard]] constexpr Range holders_with(int rank) const {
    if (ranks_ <= kv_heads_) {
      return {rank, 1};
    }
    const int head = kv_heads_of(rank).first;
    const int first = ranks_ * head / kv_heads_;
    return {first, (ranks_ * (head + 1) / kv_heads_) - first};
  }

  int kv_heads_;
  int group_;
  int ranks_;
  bool caches_by_query_head_;
};

}  // namespace moebius
