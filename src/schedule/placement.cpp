#include "schedule/placement.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <queue>
#include <ranges>
#include <utility>

namespace moebius {
namespace {

enum class Packing : std::uint8_t { kLeastLoaded, kPresentOwner, kFirstFit };

// A group stays whole if it leaves its rank within a sixteenth of a fair share.
constexpr int kShareOverExcess = 16;

// Two paths that part never meet again.
int common_length(PrefixPath a, PrefixPath b) {
  const auto indices = std::views::iota(0, static_cast<int>(std::min(a.size(), b.size())));
  return std::ranges::partition_point(indices, [&](int i) { return a[i] == b[i]; }) - indices.begin();
}

// A rank's load is the pages that a step reads there, so a shared page counts for each request; but it takes room once.
class Packer {
 public:
  Packer(std::span<const Resident> residents, const RankLimits& limits)
      : residents_(residents), limits_(limits), order_(residents.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, [&](int a, int b) {
      const PrefixPath one = residents[a].common;
      const PrefixPath another = residents[b].common;
      const std::size_t same = common_length(one, another);
      return same < another.size() && (same == one.size() || one[same] < another[same]);
    });
    for (int i = 0; i < std::ssize(order_); ++i) {
      overlaps_.push_back(i == 0 ? 0 : common_length(at(i - 1).common, at(i).common));
      loads_before_.push_back(loads_before_.back() + at(i).pages + limits.pages_per_state);
      for (const PrefixId id : at(i).common.subspan(overlaps_.back())) {
        ids_end_ = std::max(ids_end_, id + 1);
      }
    }
    const std::int64_t share = loads_before_.back() / limits.ranks;
    fair_load_ = share + (share / kShareOverExcess);
  }

  std::optional<std::vector<int>> pack(Packing packing) {
    ranks_ = {};
    holders_.assign(ids_end_, 0);
    std::priority_queue<Group> groups;
    for (int first = 0, end = 1; first < std::ssize(order_); ++end) {
      if (end == std::ssize(order_) || overlaps_[end] == 0) {
        groups.push(group(std::exchange(first, end), end));
      }
    }
    std::vector<int> owners(order_.size());
    while (!groups.empty()) {
      const Group next = groups.top();
      groups.pop();
      if (const std::optional<int> owner = choose(next, packing)) {
        put(next, *owner, owners);
      } else if (next.size() == 1) {
        return std::nullopt;
      } else {
        const int cut = weakest_link(next);
        groups.push(group(next.first, cut));
        groups.push(group(cut, next.end));
      }
    }
    return owners;
  }

 private:
  // Of `order_`.
  struct Group {
    std::int64_t load = 0;
    int first = 0;
    int end = 0;

    [[nodiscard]] int size() const { return end - first; }
    bool operator<(const Group& other) const { return std::pair(load, -first) < std::pair(other.load, -other.first); }
  };
  struct Rank {
    std::int64_t load = 0;
    std::int64_t pages = 0;
    int slots = 0;
  };

  [[nodiscard]] const Resident& at(int i) const { return residents_[order_[i]]; }
  [[nodiscard]] Group group(int first, int end) const {
    return {loads_before_[end] - loads_before_[first], first, end};
  }

  [[nodiscard]] int pages_there(int i, int rank) const {
    const PrefixPath path = at(i).common;
    return std::ranges::partition_point(path, [&](PrefixId id) { return (holders_[id] & pool_bit(rank)) != 0; }) -
           path.begin();
  }

  [[nodiscard]] bool fits(const Group& group, int rank, Packing packing) const {
    if (ranks_[rank].slots + group.size() > limits_.slots ||
        (packing == Packing::kLeastLoaded && group.size() > 1 && ranks_[rank].load + group.load > fair_load_)) {
      return false;
    }
    std::int64_t pages = ranks_[rank].pages;
    for (int i = group.first; i < group.end; ++i) {
      if (packing == Packing::kPresentOwner && at(i).owner != rank) {
        return false;
      }
      pages += at(i).pages - std::max(pages_there(i, rank), i == group.first ? 0 : overlaps_[i]);
    }
    return pages <= limits_.pages;
  }

  [[nodiscard]] std::optional<int> choose(const Group& group, Packing packing) const {
    std::optional<int> owner;
    for (int rank = 0; rank < limits_.ranks; ++rank) {
      const bool is_better = !owner || (packing == Packing::kLeastLoaded && ranks_[rank].load < ranks_[*owner].load);
      if (is_better && fits(group, rank, packing)) {
        owner = rank;
      }
    }
    return owner;
  }

  void put(const Group& group, int rank, std::vector<int>& owners) {
    ranks_[rank].load += group.load;
    ranks_[rank].slots += group.size();
    for (int i = group.first; i < group.end; ++i) {
      const int there = pages_there(i, rank);
      ranks_[rank].pages += at(i).pages - there;
      for (const PrefixId id : at(i).common.subspan(there)) {
        holders_[id] |= pool_bit(rank);
      }
      owners[order_[i]] = rank;
    }
  }

  // Where the fewest pages are in common; of such places, the nearest to the middle.
  [[nodiscard]] int weakest_link(const Group& group) const {
    return std::ranges::min(std::views::iota(group.first + 1, group.end), {}, [&](int i) {
      return std::pair(overlaps_[i], std::abs((2 * i) - group.first - group.end));
    });
  }

  std::span<const Resident> residents_;
  RankLimits limits_;
  std::vector<int> order_;     // by prefix, so that each is next to those that it has most in common with
  std::vector<int> overlaps_;  // [i]: the pages in common with the one before
  std::vector<std::int64_t> loads_before_{0};  // [i]
  std::int64_t fair_load_ = 0;
  PrefixId ids_end_ = 0;

  std::array<Rank, kMaxRanks> ranks_{};
  std::vector<PoolSet> holders_;  // [prefix]
};

}  // namespace

std::optional<std::vector<int>> place_on_ranks(std::span<const Resident> residents, const RankLimits& limits) {
  Packer packer(residents, limits);
  for (const Packing packing : {Packing::kLeastLoaded, Packing::kPresentOwner, Packing::kFirstFit}) {
    if (auto owners = packer.pack(packing)) {
      return owners;
    }
  }
  return std::nullopt;
}

}  // namespace moebius
