#include "schedule/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "schedule/admission.h"

namespace moebius {
namespace {

// Where a sequence is, or belongs, in a queue that is sorted oldest first.
template <typename Queue>
auto place_in(Queue& queue, const Sequence& sequence) {
  return std::ranges::lower_bound(queue, sequence.id, {}, &Sequence::id);
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, Layout layout, bool prefix_cache)
    : capacity_(capacity),
      layout_(layout),
      tp_layers_(tp_layers_of(layout, capacity.layers)),
      tables_(capacity, layout, prefix_cache),
      seats_(capacity) {
  const int longest_pages = capacity.pages_per_seat();
  check(tables_.pages_per_pool(layout) >= longest_pages &&
            (!capacity.switches() || tables_.pages_per_pool(other(layout)) >= longest_pages),
        "Fits alone: the longest request fits one pool of every layout that is run");
  check(capacity.seats > 0 && capacity.seats_per_home > 0 && capacity.scores_per_home >= capacity.seats_per_home,
        "Within budget: there are seats, and every seat can be scored in one step");
}

void Scheduler::add(RequestId id, Request request, std::vector<Output>& outputs) {
  check(id > last_id_, "Oldest first: ids rise, from 1");
  last_id_ = id;
  Sequence sequence(id, std::move(request), capacity_, tables_.caches());
  if (sequence.fully_planned()) {
    outputs.push_back({.id = id, .layout = layout_, .finish = Finish::kLength});
    return;
  }
  masked_requests_ += sequence.masked ? 1 : 0;
  waiting_.push_back(&sequences_.emplace(id, std::move(sequence)).first->second);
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
    unseat(*sequence);
    waiting_.insert(place_in(waiting_, *sequence), sequence);
  }
}

void Scheduler::flush_prefix_cache() { tables_.flush(); }

bool Scheduler::awaits_masks() const {
  return masked_requests_ > 0 && std::ranges::any_of(running_, [](const Sequence* sequence) {
           return sequence->awaits_mask() && sequence->decodes() && !sequence->in_flight();
         });
}

double Scheduler::used_share(int rank) const {
  return 1.0 - (1.0 * tables_.free_pages(layout_, rank) / tables_.pages_per_pool(layout_));
}

std::optional<StepPlan> Scheduler::plan_step() {
  last_admitted_.clear();
  StepBuilder step(capacity_, tp_layers_, running_.size());
  share_edit_budget();
  plan_decodes(step);
  plan_prefills(step);
  admit(step);
  if (step.plan.segments.empty()) {
    check(open_requests_ == 0 || !in_flight_.empty() || masked_requests_ > 0,
          "Oldest first: while a request is open, some step is under way or some mask is awaited");
    return std::nullopt;
  }

  // A request whose last row is planned needs only its result: the next plan may have its seat and pages.
  for (Sequence* sequence : running_) {
    if (sequence->fully_planned()) {
      unseat(*sequence);
    }
  }
  std::erase_if(running_, [](const Sequence* sequence) { return sequence->seat == Sequence::kNoSeat; });

  in_flight_.push_back({.layout = layout_,
                        .rolling = rolling(),
                        .scored = std::move(step.scored),
                        .awaited_routes = std::move(step.awaited_routes)});
  return std::move(step.plan);
}

void Scheduler::apply(const StepResult& result, std::vector<Output>& outputs) {
  check(!in_flight_.empty(), "In order: a result belongs to a step in flight");
  const StepInFlight& step = in_flight_.front();
  check(result.chosen.size() == step.scored.size() && (result.top.empty() || result.top.size() == step.scored.size()),
        "In order: a result has one entry for each score of its plan");
  for (const AwaitedRoutes& awaited : step.awaited_routes) {
    awaited.fill(result.routes, capacity_.routes_per_row);
  }
  for (std::size_t index = 0; index < step.scored.size(); ++index) {
    Sequence& sequence = *step.scored[index];
    const bool was_open = !sequence.ended;
    if (auto output = sequence.collect(result.chosen[index], result.top.empty() ? nullptr : &result.top[index])) {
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

// When a home's decodes have more edits than fit a step, they take turns. The oldest has every turn, as elsewhere.
void Scheduler::share_edit_budget() {
  std::array<std::vector<Sequence*>, kMaxRanks> by_home;
  for (Sequence* sequence : running_) {
    sequence->awaits_turn = false;
    if (sequence->has_edits() && sequence->decodes() && sequence->next_edits()) {
      by_home[sequence->home].push_back(sequence);
    }
  }
  ++turns_;
  for (std::vector<Sequence*>& queue : by_home) {
    std::ranges::stable_sort(queue | std::views::drop(1), {}, &Sequence::last_turn);
    int words_left = capacity_.edit_words_per_home;
    for (Sequence* sequence : queue) {
      const int words = sequence->next_edits()->words();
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
  if (!tables_.shares(sequence.seat)) {
    return;
  }
  const int full_pages = std::min(sequence.cached, static_cast<int>(sequence.tokens.size())) / kPageTokens;
  for (auto page = static_cast<int>(tables_.prefix(sequence.seat).size()); page < full_pages; ++page) {
    tables_.share_next(sequence.seat, sequence.page_tokens(page),
                       sequence.routes ? sequence.routes->page(page) : nullptr);
  }
}

void Scheduler::plan_decodes(StepBuilder& step) {
  // By index, because making room removes later entries. Those have nothing in this plan yet.
  for (std::size_t index = 0; index < running_.size(); ++index) {
    Sequence& sequence = *running_[index];
    share_full_pages(sequence);
    if (!sequence.decodes() || step.rows_that_fit(sequence) == 0) {
      continue;
    }
    if (needs_page(sequence)) {
      if (!make_room_for(index)) {
        continue;
      }
      tables_.grow(sequence.seat, 1);
    }
    plan_rows(sequence, 1, step);
  }
}

void Scheduler::plan_prefills(StepBuilder& step) {
  for (Sequence* sequence : running_) {
    if (sequence->cached + 1 < sequence->ready_rows()) {
      if (const int rows = step.rows_that_fit(*sequence); rows > 0) {
        plan_rows(*sequence, rows, step);
      }
    }
  }
}

void Scheduler::plan_rows(Sequence& sequence, int rows, StepBuilder& step) {
  tables_.tell(sequence.seat, step.plan.pages);
  step.add(sequence, rows);
}

void Scheduler::admit(StepBuilder& step) {
  if (waiting_.empty() || std::ssize(running_) == capacity_.seats) {
    return;
  }
  Admission admission(capacity_, tables_, running_, open_requests_);
  // A preempted request's last token is in the table of a seat that it no longer has, so the host must see it first.
  for (auto next = waiting_.begin(); next != waiting_.end() && !(*next)->awaits_token() && !step.is_full();) {
    Sequence& sequence = **next;
    // Its grammar may be long in coming, or it has nothing to run meanwhile.
    if (sequence.awaits_mask() && (!sequence.has_output || sequence.decodes())) {
      ++next;
      continue;
    }
    const std::optional<Place> place = admission.choose(sequence, step);
    if (!place) {
      return;
    }
    if (!place->starts_now) {
      admission.reserve(sequence, *place);
      ++next;
      continue;
    }
    next = waiting_.erase(next);
    seat(sequence, place->home, place->found_pages);
    admission.add_seated(sequence);
    plan_rows(sequence, step.rows_that_fit(sequence), step);
  }
}

void Scheduler::seat(Sequence& sequence, int home, int found_pages) {
  last_admitted_.push_back(sequence.id);
  running_.insert(place_in(running_, sequence), &sequence);
  sequence.home = home;
  sequence.seat = seats_.take(home);
  sequence.cached = found_pages * kPageTokens;
  sequence.found_tokens = std::min(sequence.found_tokens.value_or(sequence.cached), sequence.cached);

  const PrefixMatch match = std::exchange(sequence.match, {});
  const PrefixPath found = PrefixPath(match.path).first(found_pages);
  tables_.open(sequence.seat, home, found);
  tables_.grow(sequence.seat, pages_for(sequence.ready_rows()) - found_pages);
  if (sequence.routes) {
    sequence.routes->restart();
    for (const PrefixId id : found) {
      sequence.routes->add_found(tables_.tree().routes(id));
    }
  }
}

bool Scheduler::needs_page(const Sequence& sequence) const {
  return sequence.cached == tables_.page_count(sequence.seat) * kPageTokens;
}

bool Scheduler::lacks_pages(Layout layout, int home) const {
  return tables_.is_live(layout) && tables_.free_pages(layout, home) == 0;
}

// Frees a page for a running request by preempting the youngest of its pool, and the next if that one shared all its
// pages. The youngest itself just sits the step out: it keeps its KV, in case an older request ends before another
// needs a page.
bool Scheduler::make_room_for(std::size_t running_index) {
  const int home = running_[running_index]->home;
  while (lacks_pages(Layout::kEp, home) || lacks_pages(Layout::kTp, home)) {
    std::size_t index = running_.size() - 1;
    while (index > running_index && lacks_pages(Layout::kEp, home) && running_[index]->home != home) {
      --index;
    }
    if (index == running_index) {
      return false;
    }
    Sequence& victim = *running_[index];
    running_.erase(running_.begin() + static_cast<std::ptrdiff_t>(index));
    unseat(victim);
    waiting_.insert(place_in(waiting_, victim), &victim);
    ++preemptions_;
  }
  return true;
}

void Scheduler::unseat(Sequence& sequence) {
  share_full_pages(sequence);
  tables_.close(sequence.seat);
  seats_.release(sequence.seat, sequence.home);
  sequence.seat = Sequence::kNoSeat;
  sequence.cached = 0;
  sequence.awaits_turn = false;
}

// Takes a sequence that has just ended out of its queue. A fully planned one is in neither.
void Scheduler::retire(Sequence& sequence) {
  if (sequence.seat != Sequence::kNoSeat) {
    running_.erase(place_in(running_, sequence));
    unseat(sequence);
  } else if (!sequence.fully_planned()) {
    waiting_.erase(place_in(waiting_, sequence));
  }
  --open_requests_;
  masked_requests_ -= sequence.masked ? 1 : 0;
  check(open_requests_ > 0 || used_pages() == 0, "One writer: with no request open, every page is free");
}

}  // namespace moebius
