// Steps that are planned before their masks are known. See "Late masks" in README.md.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "schedule/scheduler.h"

namespace moebius {

bool Scheduler::awaits_late_mask(RequestId id) const {
  const auto found = sequences_.find(id);
  return found != sequences_.end() && found->second.awaits_late_mask();
}

bool Scheduler::awaits_late_masks() {
  const StepInFlight& step = in_flight_.back();
  while (late_.known < late_.rows.size() && !step.scored[late_.rows[late_.known].row]->awaits_late_mask()) {
    ++late_.known;
  }
  return late_.known < late_.rows.size();
}

void Scheduler::note_slow_masks() {
  for (const LateRow& late : late_.rows) {
    Sequence& sequence = *in_flight_.back().scored[late.row];
    sequence.mask_record.note(sequence.awaits_late_mask(), sequence.scored - 1);
  }
}

LateMasks Scheduler::close_step() {
  check(has_open_step() && in_flight_.size() == 1, "Late masks: an open step is closed once all before it are applied");
  OpenStep open = std::exchange(late_, {});
  LateMasks masks{.processor_words = std::move(open.processor_words)};
  for (const LateRow& late : open.rows) {
    Sequence*& sequence = in_flight_.back().scored[late.row];
    const bool is_missing = sequence->awaits_late_mask();
    sequence->is_late = false;
    if (const std::optional<TokenMask> mask = sequence->take_mask()) {
      check(std::ssize(*mask) == late.mask_words, "Late masks: a request's masks are all of one size");
      std::ranges::copy(*mask, masks.processor_words.begin() + late.first_word);
    } else {
      masks.unmasked_rows.push_back(late.row);
    }
    if (is_missing) {
      take_back_row(*std::exchange(sequence, nullptr));
    }
  }
  return masks;
}

// Its KV is simply written again, but a state has moved on.
void Scheduler::take_back_row(Sequence& sequence) {
  --sequence.scored;
  --sequence.cached;
  if (sequence.routed_experts) {
    sequence.routed_experts->take_back(sequence.cached);
  }
  if (capacity_.has_states()) {
    preempt(place_in(running_, sequence) - running_.begin(), /*for_stronger=*/false);
  }
}

}  // namespace moebius
