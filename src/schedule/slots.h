// The seats that are free, and how many each rank is home to.
#pragma once

#include <array>
#include <vector>

#include "base/limits.h"
#include "layout/capacity.h"

namespace moebius {

class Seats {
 public:
  explicit Seats(const Capacity& capacity);

  [[nodiscard]] bool has_room(int home) const { return !free_.empty() && taken_[home] < seats_per_home_; }

  int take(int home);
  void release(int seat, int home);
  // A seat keeps its number when its home changes, and with it the token last sampled.
  void rehome(int from, int to);

 private:
  int seats_per_home_;
  std::vector<int> free_;
  std::array<int, kMaxRanks> taken_{};
};

}  // namespace moebius
