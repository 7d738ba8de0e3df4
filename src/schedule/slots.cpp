#include "schedule/slots.h"

#include <numeric>

#include "base/error.h"

namespace moebius {

Slots::Slots(const Capacity& capacity) : slots_per_rank_(capacity.slots_per_rank), free_(capacity.slots) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int Slots::take(int owner) {
  check(has_room(owner), "Within budget: a request is admitted only where there is room");
  const int slot = free_.back();
  free_.pop_back();
  ++taken_[owner];
  return slot;
}

void Slots::release(int slot, int owner) {
  check(taken_[owner] > 0, "One writer: a slot is released by its owner");
  free_.push_back(slot);
  --taken_[owner];
}

void Slots::reassign(int from, int to) {
  --taken_[from];
  ++taken_[to];
}

}  // namespace moebius
