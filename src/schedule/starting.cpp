// The scheduler's part in starting requests: which go into a step, in what order, and who makes way for them.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "schedule/admission.h"
#include "schedule/prefills.h"
#include "schedule/scheduler.h"

namespace moebius {
namespace {

// Each makes the scheduler look at the running requests again.
constexpr int kMostVictimsInStep = 16;

}  // namespace

void Scheduler::plan_prefills(StepBuilder& step) {
  Prefills prefills(step, tables_);
  std::vector<Sequence*> under_way;
  for (Sequence* sequence : running_) {
    if (sequence->cached + 1 < sequence->ready_rows()) {
      under_way.push_back(sequence);
    } else if (sequence->lent_rows > 0) {  // its last row has gone as a decode
      prefills.settle(*sequence, 1);
    }
  }
  auto next_under_way = under_way.begin();
  const auto go_on_through = [&](std::int64_t precedence) {
    for (; next_under_way != under_way.end() && (*next_under_way)->precedence <= precedence; ++next_under_way) {
      prefills.go_on(**next_under_way);
    }
  };

  std::optional<Admission> admission;
  int passed_over = 0;
  // A preempted request's last token is in the table of a slot that it no longer has, so the host must see it first.
  for (auto next = waiting_.begin();
       next != waiting_.end() && !(*next)->awaits_token() && std::ssize(running_) < capacity_.slots;) {
    Sequence& sequence = **next;
    go_on_through(sequence.precedence);
    if (prefills.is_full(passed_over)) {
      break;
    }
    if (sequence.stands_aside()) {
      ++next;
      continue;
    }
    if (!admission) {
      admission.emplace(capacity_, tables_, running_, open_requests_);
    }
    const std::optional<Place> place = admission->choose(sequence, prefills);
    if (!place) {
      break;
    }
    if (place->starts_now) {
      next = waiting_.erase(next);
      start(sequence, place->owner, place->found_pages);
      admission->add_running(sequence);
      prefills.begin(sequence);
      continue;
    }
    admission->reserve(sequence, *place);
    passed_over += step.is_full() ? 1 : 0;
    if (StateTables* states = tables_.states(); states != nullptr && place->leader != nullptr) {
      states->points(place->leader->slot).add(place->shared_pages);
    }
    ++next;
  }
  go_on_through(std::numeric_limits<std::int64_t>::max());
  prefills.finish();
}

void Scheduler::start(Sequence& sequence, int owner, int found_pages) {
  if (const Sequence* oldest = eldest(); !sequence.found_tokens && sequence.precedence < oldest->precedence) {
    ++passes_;
  }
  sequence.redone_rows += std::max(std::exchange(sequence.lost_rows, 0) - (found_pages * kPageTokens), 0);
  if (sequence.redone_rows > sequence.ready_rows() + kSpareRedoneRows) {
    sequence.precedence = Sequence::kPromoted;
  }
  running_.insert(place_in(running_, sequence), &sequence);
  sequence.owner = owner;
  sequence.slot = slots_.take(owner);
  last_admitted_.push_back({.id = sequence.id, .slot = sequence.slot});
  sequence.cached = found_pages * kPageTokens;
  sequence.found_tokens = std::min(sequence.found_tokens.value_or(sequence.cached), sequence.cached);

  const PrefixMatch match = std::exchange(sequence.match, {});
  const PrefixPath found = PrefixPath(match.path).first(found_pages);
  tables_.open(sequence.slot, owner, found);
  if (StateTables* states = tables_.states()) {
    states->open(sequence.slot, owner, found,
                 tables_.caches() ? SnapshotPoints(found_pages, tables_.pages_matched(match.path, owner),
                                                   sequence.prompt_tokens, sequence.ready_rows())
                                  : SnapshotPoints());
  }
  tables_.grow(sequence.slot, pages_for(sequence.ready_rows()) - found_pages);
  if (sequence.routed_experts) {
    sequence.routed_experts->restart();
    for (const PrefixId id : found) {
      sequence.routed_experts->add_found(tables_.tree().routed_experts(id));
    }
  }
}

// Null if every open request is fully planned.
Sequence* Scheduler::eldest() {
  for (; !arrivals_.empty(); arrivals_.pop_front(), passes_ = 0) {
    const auto found = sequences_.find(arrivals_.front());
    if (found != sequences_.end() && !found->second.ended && !found->second.fully_planned()) {
      return &found->second;
    }
  }
  return nullptr;
}

void Scheduler::promote_eldest() {
  Sequence* sequence = passes_ >= kMostPasses ? eldest() : nullptr;
  if (sequence == nullptr || passes_ < kMostPasses) {
    return;
  }
  const auto to_front = [sequence](auto& queue) {
    const auto place = place_in(queue, *sequence);
    std::rotate(queue.begin(), place, place + 1);
  };
  sequence->slot == Sequence::kNoSlot ? to_front(waiting_) : to_front(running_);
  sequence->precedence = Sequence::kPromoted;
  passes_ = 0;
}

// Before anything is planned, since a victim may have no rows in the step.
void Scheduler::make_way(StepBuilder& step) {
  for (int victims = 0; victims < kMostVictimsInStep; ++victims) {
    const std::optional<std::size_t> victim = next_victim(step);
    if (!victim) {
      return;
    }
    preempt(*victim, true);
  }
}

// For the first request that has no room, among as many as one step can start.
std::optional<std::size_t> Scheduler::next_victim(StepBuilder& step) {
  const auto outranks_some = [this](const Sequence* sequence) {
    return sequence->precedence < running_.back()->precedence;
  };
  if (waiting_.empty() || running_.empty() || !outranks_some(waiting_.front())) {
    return std::nullopt;
  }
  for (const Sequence* sequence : running_) {  // or the last step's snapshots would not be found
    share_full_pages(*sequence);
  }
  Admission admission(capacity_, tables_, running_, open_requests_);
  const Prefills prefills(step, tables_);
  std::int64_t tokens = tables_.is_live(Layout::kTp) ? capacity_.tp_step_tokens
                                                     : std::int64_t{capacity_.ep_step_tokens} * capacity_.ranks;
  const Sequence* starting = nullptr;
  for (const Sequence* sequence : waiting_) {
    if (tokens <= 0 || !outranks_some(sequence) || sequence->awaits_token()) {
      break;
    }
    if (sequence->stands_aside()) {
      continue;
    }
    if (starting != nullptr && sequence->prompt_hash == starting->prompt_hash) {
      break;  // it will wait for that one's pages, and what more it needs shows in the next step
    }
    const std::optional<Place> place = admission.choose(*sequence, prefills);
    if (!place) {
      return tables_.is_live(Layout::kEp) && is_long(*sequence) ? std::nullopt : victim_for(*sequence);
    }
    starting = place->shared_pages < sequence->prompt_pages ? sequence : nullptr;
    admission.reserve(*sequence, *place);
    tokens -= sequence->ready_rows() - (place->shared_pages * kPageTokens);
  }
  return std::nullopt;
}

// The last running request of a weaker priority, if all such together could make room. Under EP it is one of the rank
// with the most free pages, so that further victims come from the same rank.
std::optional<std::size_t> Scheduler::victim_for(const Sequence& sequence) const {
  const auto is_weaker = [&](std::size_t index) { return running_[index]->precedence > sequence.priority; };
  std::array<int, kTpPool + 1> weaker_pages{};
  std::size_t first_weaker = running_.size();
  while (first_weaker > 0 && is_weaker(first_weaker - 1)) {
    const Sequence& weaker = *running_[--first_weaker];
    for (const Layout layout : kLayouts) {
      weaker_pages[pool_of(layout, weaker.owner)] += tables_.page_count(weaker.slot);
    }
  }
  std::optional<std::size_t> victim;
  int most_free = -1;
  for (std::size_t index = first_weaker; index < running_.size(); ++index) {
    const int owner = running_[index]->owner;
    const auto could_fit = [&](Layout layout) {
      return !tables_.is_live(layout) ||
             tables_.free_pages(layout, owner) + weaker_pages[pool_of(layout, owner)] >= sequence.pages_to_start();
    };
    const int free = tables_.is_live(Layout::kEp) ? tables_.free_pages(Layout::kEp, owner) : 0;
    if (free >= most_free && std::ranges::all_of(kLayouts, could_fit)) {
      victim = index;
      most_free = free;
    }
  }
  return victim;
}

}  // namespace moebius
