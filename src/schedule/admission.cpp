#include "schedule/admission.h"

#include <algorithm>
#include <utility>

namespace moebius {
namespace {

// A rank may be ahead of the others' mean by a usual group of samples, or by an eighth of a fair share.
constexpr int kLeadRequests = 16;
constexpr int kShareOverLead = 8;
// A prefix draws a request only if it saves a quarter of the prefill. A chat template's opening does not.
constexpr int kPrefillOverSaving = 4;

int fair_requests(const Capacity& capacity, int load) {
  const int requests = std::min(load, capacity.slots);
  const int lead = std::max(kLeadRequests, requests / capacity.ranks / kShareOverLead);
  return ceil_div(requests + (lead * (capacity.ranks - 1)), capacity.ranks);
}

}  // namespace

Admission::Admission(const Capacity& capacity, const PageTables& tables, std::span<Sequence* const> running, int load)
    : capacity_(capacity), tables_(tables), states_(tables.states()), fair_requests_(fair_requests(capacity, load)) {
  for (const Sequence* sequence : running) {
    add_running(*sequence);
  }
}

std::optional<Place> Admission::choose(const Sequence& sequence, const Prefills& prefills) const {
  // Under TP every rank reads every page, so the slots decide.
  const bool has_ep = tables_.is_live(Layout::kEp);
  const auto load_at = [&](const Place& place) {
    return std::pair(has_ep ? owners_[place.owner].context_pages : 0, owners_[place.owner].requests);
  };
  const auto appeal_of = [&](const Place& place) { return std::pair(-place.shared_pages, load_at(place)); };

  // One with tokens of its own is best, and then one that can borrow them.
  std::optional<Place> lightest;
  int least_want = 0;
  std::optional<Place> holder;
  std::array<Place, kMaxRanks> places = places_of(sequence);
  for (Place& place : std::span(places).first(capacity_.ranks)) {
    if (!has_room(place)) {
      continue;
    }
    const int position = place.found_pages * kPageTokens;
    const bool has_own = !only_loans_ && prefills.step().rows_that_fit(sequence, place.owner, position) > 0;
    const bool has_tokens = has_own || prefills.can_borrow(sequence, place.owner, position);
    place.starts_now = has_tokens && place.shared_pages == place.found_pages;
    const int want = int{!has_own} + int{!has_tokens};
    if ((has_tokens || prefills.has_lender()) &&
        (!lightest || std::pair(want, load_at(place)) < std::pair(least_want, load_at(*lightest)))) {
      lightest = place;
      lightest->lacks_tokens = !has_tokens;
      least_want = want;
    }
    if (has_ep && owners_[place.owner].requests < fair_requests_ &&
        (!holder || appeal_of(place) < appeal_of(*holder))) {
      holder = place;
    }
  }
  const int rows_anyway = lightest ? lightest->shared_pages * kPageTokens : 0;
  const int rows_saved = holder ? (holder->shared_pages * kPageTokens) - rows_anyway : 0;
  return rows_saved * kPrefillOverSaving >= sequence.ready_rows() - rows_anyway ? holder : lightest;
}

int Admission::tp_pages_wanted(const Sequence& sequence) const {
  const std::array<Place, kMaxRanks> places = places_of(sequence);
  const auto needed = [](const Place& place) { return place.needed(Layout::kTp); };
  return reserved_tp_pages_ + needed(std::ranges::min(std::span(places).first(capacity_.ranks), {}, needed));
}

void Admission::add_running(const Sequence& sequence) {
  Owner& owner = owners_[sequence.owner];
  const int pages = tables_.page_count(sequence.slot);
  ++requests_;
  ++owner.requests;
  owner.context_pages += pages + capacity_.pages_per_state;
  if (pages < pages_for(sequence.total_rows)) {
    ++owner.reserved_pages;
    ++reserved_tp_pages_;
  }
  const int last = pages_sure_to_fill(sequence);
  if (tables_.shares(sequence.slot) && (states_ != nullptr ? !states_->points(sequence.slot).has_passed(last)
                                                           : std::ssize(tables_.prefix(sequence.slot)) < last)) {
    leaders_.push_back(&sequence);
  }
}

void Admission::reserve(const Sequence& sequence, const Place& place) {
  Owner& owner = owners_[place.owner];
  ++requests_;
  ++owner.requests;
  owner.context_pages += pages_for(sequence.ready_rows()) + capacity_.pages_per_state;
  owner.reserved_pages += place.needed(Layout::kEp);
  reserved_tp_pages_ += place.needed(Layout::kTp);
  ++owner.reserved_states;
  ++reserved_tp_states_;
  only_loans_ = only_loans_ || place.lacks_tokens;
}

std::array<Place, kMaxRanks> Admission::places_of(const Sequence& sequence) const {
  const PrefixPath path = sequence.search(tables_.tree());
  std::array<Place, kMaxRanks> places{};
  const std::span<Place> distinct = std::span(places).first(tables_.is_live(Layout::kEp) ? capacity_.ranks : 1);
  for (int owner = 0; Place& place : distinct) {
    place.owner = owner++;
    place.shared_pages = place.found_pages = tables_.pages_found(path, place.owner);
  }
  for (const Sequence* leader : leaders_) {
    Place& place = distinct[distinct.size() == 1 ? 0 : leader->owner];
    if (leader->order() < sequence.order() && place.shared_pages < sequence.reusable_pages()) {
      if (const int pages = pages_filled_by(*leader, sequence, place.found_pages); pages > place.shared_pages) {
        place.shared_pages = pages;
        place.leader = leader;
      }
    }
  }
  for (Place& place : distinct) {
    for (const Layout layout : kLayouts) {
      if (tables_.is_live(layout)) {
        place.free_needed[static_cast<int>(layout)] =
            sequence.pages_to_start() - (place.shared_pages - place.found_pages) -
            tables_.pages_in_use(path.first(place.found_pages), layout, place.owner);
      }
    }
  }
  for (auto owner = static_cast<int>(distinct.size()); owner < capacity_.ranks; ++owner) {
    places[owner] = places[0];
    places[owner].owner = owner;
  }
  return places;
}

// Its last row may have to wait for a mask, and nobody else should. A snapshot is taken with the row that follows it.
int Admission::pages_sure_to_fill(const Sequence& sequence) const {
  const int rows = sequence.ready_rows() - (states_ != nullptr ? 2 : 1);
  return std::min(rows, static_cast<int>(sequence.tokens.size())) / kPageTokens;
}

// How many pages the sequence will find once the leader is prefilled, if that goes on from where the search ended. With
// states it may go on from anywhere on the path, since pages without a snapshot are computed again.
int Admission::pages_filled_by(const Sequence& leader, const Sequence& sequence, int found_pages) const {
  const PrefixPath filled = tables_.prefix(leader.slot);
  const PrefixPath path = sequence.match.path;
  auto pages = static_cast<int>(filled.size());
  if (leader.cache_salt != sequence.cache_salt ||
      (states_ != nullptr ? pages > std::ssize(path) : pages != found_pages) ||
      (pages > 0 && filled.back() != path[pages - 1])) {
    return 0;
  }
  const int most = std::min(pages_sure_to_fill(leader), sequence.reusable_pages());
  while (pages < most && std::ranges::equal(leader.page_tokens(pages), sequence.page_tokens(pages))) {
    ++pages;
  }
  return states_ != nullptr ? states_->points(leader.slot).offer(found_pages, pages) : pages;
}

bool Admission::has_room(const Place& place) const {
  const auto fits = [&](Layout layout, int reserved_pages, int reserved_states) {
    return !tables_.is_live(layout) ||
           (place.needed(layout) + reserved_pages <= tables_.free_pages(layout, place.owner) &&
            (states_ == nullptr || reserved_states < states_->free_states(layout, place.owner)));
  };
  const Owner& owner = owners_[place.owner];
  return requests_ < capacity_.slots && owner.requests < capacity_.slots_per_rank &&
         fits(Layout::kTp, reserved_tp_pages_, reserved_tp_states_) &&
         fits(Layout::kEp, owner.reserved_pages, owner.reserved_states);
}

}  // namespace moebius
