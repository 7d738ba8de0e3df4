#include "schedule/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace moebius {

Scheduler::Scheduler(const Capacity& capacity, Layout layout, bool prefix_cache)
    : capacity_(capacity),
      layout_(layout),
      tp_layers_(tp_layers_of(layout, capacity.layers)),
      tables_(capacity, layout, prefix_cache),
      slots_(capacity) {
  check(capacity.runs(layout) &&
            tables_.pages_per_pool(capacity.switches() ? Layout::kTp : layout) >= capacity.pages_per_slot(),
        "Fits alone: the longest request fits TP's pool, or one of EP's if TP is never run");
  check(capacity.slots > 0 && capacity.slots_per_rank > 0 && capacity.logits_rows_per_rank >= capacity.slots_per_rank,
        "Within budget: there are slots, and every slot can be scored in one step");
  check(!capacity.has_states() ||
            std::ranges::all_of(kLayouts,
                                [&](Layout run) { return !capacity.runs(run) || capacity.total_states(run) > 0; }),
        "Fits alone: every layout that is run has a state");
}

void Scheduler::add(RequestId id, Request request, std::vector<Output>& outputs) {
  check(id > last_id_, "In turn: ids rise, from 1");
  last_id_ = id;
  Sequence sequence(id, std::move(request), capacity_, tables_.caches());
  if (sequence.fully_planned()) {
    outputs.push_back({.id = id, .layout = layout_, .finish = Finish::kLength});
    return;
  }
  masked_requests_ += sequence.masked ? 1 : 0;
  Sequence& added = sequences_.emplace(id, std::move(sequence)).first->second;
  waiting_.insert(place_in(waiting_, added), &added);
  arrivals_.push_back(id);
  if (drafter_) {
    drafter_->begin(id, added.tokens, added.cache_salt);
  }
  ++open_requests_;
}

void Scheduler::cancel(RequestId id, std::vector<Output>& outputs) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end() || found->second.ended) {
    return;
  }
  Sequence& sequence = found->second;
  sequence.ended = true;
  retire(sequence);
  outputs.push_back(sequence.complete({.id = id, .layout = layout_, .finish = Finish::kCancelled}));
  if (!sequence.in_flight()) {
    sequences_.erase(found);
  }
}

void Scheduler::allow(RequestId id, TokenMask mask) {
  if (const auto found = sequences_.find(id); found != sequences_.end() && found->second.masked) {
    found->second.late_mask_words = takes_masks_late_ ? static_cast<int>(mask.size()) : 0;
    if (mask.empty()) {
      ++found->second.free_tokens;
    } else {
      found->second.mask = std::move(mask);
    }
  }
}

void Scheduler::retract_all() {
  check(in_flight_.empty(), "In order: requests are retracted between steps");
  for (Sequence* sequence : std::exchange(running_, {})) {
    release_slot(*sequence);
    waiting_.insert(place_in(waiting_, *sequence), sequence);
  }
}

void Scheduler::flush_prefix_cache() { tables_.flush(); }

bool Scheduler::awaits_masks() const {
  return masked_requests_ > 0 && std::ranges::any_of(running_, [](const Sequence* sequence) {
           return sequence->awaits_mask() && sequence->decodes() && !sequence->in_flight() && !sequence->may_be_late();
         });
}

double Scheduler::used_share(int rank) const {
  return 1.0 - (1.0 * tables_.free_pages(layout_, rank) / tables_.pages_per_pool(layout_));
}

std::optional<StepPlan> Scheduler::plan_step() {
  check(!has_open_step(), "Late masks: an open step is closed before the next is planned");
  last_admitted_.clear();
  StepBuilder step(capacity_, tp_layers_, running_.size());
  promote_eldest();
  make_way(step);
  share_processor_budget();
  plan_decodes(step);
  const auto decodes = static_cast<int>(step.plan.segments.size());
  plan_prefills(step);
  if (step.plan.segments.empty()) {
    check(open_requests_ == 0 || !in_flight_.empty() || masked_requests_ > 0 || needs_tp(),
          "In turn: while a request is open, some step is under way, or a mask or TP is awaited");
    return std::nullopt;
  }
  DraftsInFlight drafts;
  if (drafter_) {
    plan_drafts(step, decodes, drafts);
  }
  if (StateTables* states = tables_.states()) {
    states->complete(step.plan);
  }
  step.add_listings();
  if (!step.late_rows.empty()) {
    step.plan.late_words = static_cast<int>(step.plan.processor_words.size());
    late_ = {.rows = std::move(step.late_rows), .processor_words = std::exchange(step.plan.processor_words, {})};
  }

  // A request whose last row is planned needs only its result: the next plan may have its slot and pages.
  for (Sequence* sequence : running_) {
    if (sequence->fully_planned()) {
      release_slot(*sequence);
    }
  }
  std::erase_if(running_, [](const Sequence* sequence) { return sequence->slot == Sequence::kNoSlot; });

  in_flight_.push_back({.layout = layout_,
                        .rolling = rolling(),
                        .scored = std::move(step.scored),
                        .awaited_routed_experts = std::move(step.awaited_routed_experts),
                        .drafts = std::move(drafts)});
  return std::move(step.plan);
}

void Scheduler::apply(const StepResult& result, std::vector<Output>& outputs) {
  check(!in_flight_.empty(), "In order: a result belongs to a step in flight");
  StepInFlight& step = in_flight_.front();
  check(result.chosen.size() == step.scored.size() && (result.top.empty() || result.top.size() == step.scored.size()),
        "In order: a result has one entry for each logits row of its plan");
  for (const AwaitedRoutedExperts& awaited : step.awaited_routed_experts) {
    awaited.fill(result.routed_experts, capacity_.routed_experts_per_row);
  }
  if (drafter_) {
    take_back_drafts(step, result);
  }
  for (std::size_t index = 0; index < step.scored.size(); ++index) {
    if (step.scored[index] == nullptr) {  // a rejected draft's, or one whose mask came too late
      continue;
    }
    Sequence& sequence = *step.scored[index];
    const bool was_open = !sequence.ended;
    if (auto output = sequence.collect(result.chosen[index], result.top.empty() ? nullptr : &result.top[index],
                                       result.lists.empty() ? nullptr : result.lists[index])) {
      output->layout = step.layout;
      output->rolling = step.rolling;
      if (output->finish == Finish::kFailed) {
        tables_.flush();  // NaN may have reached the KV of a prefix that is sound in itself
      }
      outputs.push_back(std::move(*output));
    }
    if (was_open && sequence.ended) {
      retire(sequence);
    }
    if (sequence.ended && !sequence.in_flight()) {
      sequences_.erase(RequestId{sequence.id});
    }
  }
  in_flight_.pop_front();
}

// When an owner's decodes have more logits processors than fit a step, they take turns. The first has every turn, as
// elsewhere.
void Scheduler::share_processor_budget() {
  std::array<std::vector<Sequence*>, kMaxRanks> by_owner;
  for (Sequence* sequence : running_) {
    sequence->awaits_turn = false;
    if (sequence->has_processors() && sequence->decodes() && sequence->next_processors()) {
      by_owner[sequence->owner].push_back(sequence);
    }
  }
  ++turns_;
  for (std::vector<Sequence*>& queue : by_owner) {
    std::ranges::stable_sort(queue | std::views::drop(1), {}, &Sequence::last_turn);
    int words_left = capacity_.processor_words_per_rank;
    for (Sequence* sequence : queue) {
      const int words = sequence->next_processors()->words();
      sequence->awaits_turn = words > words_left;
      if (!sequence->awaits_turn) {
        words_left -= words;
        sequence->last_turn = turns_;
      }
    }
  }
}

// Not for a sequence with rows in the step being planned, unless nobody else joins that step: a kernel may read the
// KV of earlier steps ahead of time.
void Scheduler::share_full_pages(const Sequence& sequence) {
  if (!tables_.shares(sequence.slot)) {
    return;
  }
  const int full_pages = std::min(sequence.cached, static_cast<int>(sequence.tokens.size())) / kPageTokens;
  for (auto page = static_cast<int>(tables_.prefix(sequence.slot).size()); page < full_pages; ++page) {
    tables_.share_next(sequence.slot, sequence.page_tokens(page), sequence.cache_salt,
                       sequence.routed_experts ? sequence.routed_experts->page(page) : nullptr);
  }
  if (StateTables* states = tables_.states()) {
    states->share(sequence.slot, tables_.prefix(sequence.slot));
  }
}

void Scheduler::plan_decodes(StepBuilder& step) {
  // By index, because making room removes later entries. Those have nothing in this plan yet.
  for (std::size_t index = 0; index < running_.size(); ++index) {
    Sequence& sequence = *running_[index];
    share_full_pages(sequence);
    if (!sequence.decodes() || step.rows_that_fit(sequence) == 0 ||
        (sequence.unsure_rows > 0 && sequence.cached == next_landmark(sequence, sequence.cached))) {
      continue;
    }
    if (needs_page(sequence)) {
      if (!make_room_for(index)) {
        continue;
      }
      tables_.grow(sequence.slot, 1);
    }
    tables_.tell(sequence.slot, step.plan.pages);
    step.add(sequence, 1, /*awaits_routed_experts=*/!drafter_);
  }
}

bool Scheduler::needs_page(const Sequence& sequence) const {
  return sequence.cached == tables_.page_count(sequence.slot) * kPageTokens;
}

bool Scheduler::lacks_pages(Layout layout, int owner) const {
  return tables_.is_live(layout) && tables_.free_pages(layout, owner) == 0;
}

// Frees a page for a running request by preempting the last of its pool, and the next if that one shared all its
// pages. The last itself just sits the step out: it keeps its KV, in case an earlier request ends before another
// needs a page.
bool Scheduler::make_room_for(std::size_t running_index) {
  const int owner = running_[running_index]->owner;
  while (lacks_pages(Layout::kEp, owner) || lacks_pages(Layout::kTp, owner)) {
    std::size_t index = running_.size() - 1;
    while (index > running_index && lacks_pages(Layout::kEp, owner) && running_[index]->owner != owner) {
      --index;
    }
    if (index == running_index) {
      return false;
    }
    preempt(index, running_[running_index]->precedence < running_[index]->precedence);
  }
  return true;
}

void Scheduler::preempt(std::size_t running_index, bool for_stronger) {
  Sequence& victim = *running_[running_index];
  victim.lost_rows = for_stronger ? victim.cached : 0;
  running_.erase(running_.begin() + static_cast<std::ptrdiff_t>(running_index));
  release_slot(victim);
  waiting_.insert(place_in(waiting_, victim), &victim);
  ++preemptions_;
}

void Scheduler::release_slot(Sequence& sequence) {
  share_full_pages(sequence);
  tables_.close(sequence.slot);
  slots_.release(sequence.slot, sequence.owner);
  sequence.slot = Sequence::kNoSlot;
  sequence.cached = 0;
  sequence.awaits_turn = false;
}

// Takes a sequence that has just ended out of its queue. A fully planned one is in neither.
void Scheduler::retire(Sequence& sequence) {
  if (sequence.slot != Sequence::kNoSlot) {
    running_.erase(place_in(running_, sequence));
    release_slot(sequence);
  } else if (!sequence.fully_planned()) {
    waiting_.erase(place_in(waiting_, sequence));
  }
  --open_requests_;
  if (drafter_) {
    drafter_->end(sequence.id, sequence.tokens);
  }
  eldest();  // so that the list of arrivals stays short
  masked_requests_ -= sequence.masked ? 1 : 0;
  check(open_requests_ > 0 || used_pages() == 0, "One writer: with no request open, every page is free");
}

}  // namespace moebius
