// The slots that are free, and how many each rank owns.
#pragma once

#include <array>
#include <vector>

#include "base/limits.h"
#include "layout/capacity.h"

namespace moebius {

struct SlotOwner {
  int slot = 0;
  int owner = 0;
};

class Slots {
 public:
  explicit Slots(const Capacity& capacity);

  [[nodiscard]] bool has_room(int owner) const { return !free_.empty() && taken_[owner] < slots_per_rank_; }

  int take(int owner);
  void release(int slot, int owner);
  // A slot keeps its number when its owner changes, and with it the token last sampled.
  void reassign(int from, int to);

 private:
  int slots_per_rank_;
  std::vector<int> free_;
  std::array<int, kMaxRanks> taken_{};
};

}  // namespace moebius
