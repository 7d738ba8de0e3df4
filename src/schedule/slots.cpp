#include "schedule/slots.h"

#include <numeric>

#include "base/error.h"

namespace moebius {

Seats::Seats(const Capacity& capacity) : seats_per_home_(capacity.seats_per_home), free_(capacity.seats) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int Seats::take(int home) {
  check(has_room(home), "Within budget: a request is seated only where there is room");
  const int seat = free_.back();
  free_.pop_back();
  ++taken_[home];
  return seat;
}

void Seats::release(int seat, int home) {
  check(taken_[home] > 0, "One writer: a seat is released by its home");
  free_.push_back(seat);
  --taken_[home];
}

void Seats::rehome(int from, int to) {
  --taken_[from];
  ++taken_[to];
}

}  // namespace moebius
