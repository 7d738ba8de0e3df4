// The scheduler's part in serving requests that have outgrown one rank's pool, and so can go on only in TP.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "schedule/scheduler.h"

namespace moebius {

bool Scheduler::is_long(const Sequence& sequence) const {
  return capacity_.switches() && sequence.pages_to_start() > capacity_.ep_pages;
}

const Sequence* Scheduler::first_long_running() const {
  const auto found = std::ranges::find_if(running_, [this](const Sequence* sequence) { return is_long(*sequence); });
  return found == running_.end() ? nullptr : *found;
}

const Sequence* Scheduler::long_next_in_line() const {
  const auto next = std::ranges::find_if_not(waiting_, &Sequence::stands_aside);
  return next != waiting_.end() && is_long(**next) ? *next : nullptr;
}

const Sequence* Scheduler::any_long() const {
  if (capacity_.pages_per_slot() <= capacity_.ep_pages) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(waiting_, [this](const Sequence* sequence) { return is_long(*sequence); });
  return found == waiting_.end() ? first_long_running() : *found;
}

bool Scheduler::needs_tp() const {
  return tables_.is_live(Layout::kEp) && capacity_.pages_per_slot() > capacity_.ep_pages &&
         (first_long_running() != nullptr || long_next_in_line() != nullptr);
}

bool Scheduler::make_room_in_tp() {
  const auto fits = [this](std::int64_t pages, std::int64_t requests) {
    return pages <= capacity_.tp_pages && (!capacity_.has_states() || requests <= capacity_.tp_states);
  };
  const Sequence* running = first_long_running();
  const Sequence* waiting = long_next_in_line();
  const auto stays = [&](const Sequence* sequence) {
    return (running == nullptr || sequence->order() <= running->order()) &&
           (waiting == nullptr || sequence->precedence <= waiting->priority);
  };
  // Nobody is preempted in vain: those that stay must fit even if they share nothing.
  std::int64_t staying = 0;
  std::int64_t staying_pages = 0;
  for (; staying < std::ssize(running_) && stays(running_[staying]); ++staying) {
    staying_pages += tables_.page_count(running_[staying]->slot);
  }
  const auto precedence_of = [](const Sequence* sequence) {
    return sequence != nullptr ? sequence->precedence : std::numeric_limits<std::int64_t>::max();
  };
  const std::int64_t strongest = std::min(precedence_of(running), precedence_of(waiting));

  // Merging walks the whole tree, so each round preempts as many as the excess takes at least.
  for (std::int64_t pages = tables_.pages_merged(); !fits(pages, std::ssize(running_));
       pages = tables_.pages_merged()) {
    if (!fits(staying_pages, staying)) {
      return false;
    }
    while (!fits(pages, std::ssize(running_))) {
      pages -= tables_.page_count(running_.back()->slot);
      preempt(running_.size() - 1, strongest < running_.back()->precedence);
    }
  }
  return true;
}

}  // namespace moebius
