// The scheduler's part in a switch: seeing the need, finding room in the other layout, and moving layers there.
#include <algorithm>
#include <array>
#include <format>
#include <memory_resource>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "schedule/admission.h"
#include "schedule/scheduler.h"

namespace moebius {
namespace {

std::int64_t with_a_tenth_free(std::int64_t pages) { return pages - ceil_div<std::int64_t>(pages, 10); }

}  // namespace

std::optional<Refusal> fixed_layout_refusal(const Capacity& capacity) {
  if (capacity.switches()) {
    return std::nullopt;
  }
  return Refusal{std::format("the layout is fixed to {} by --no-switching; restart without that flag to switch",
                             name(capacity.runs(Layout::kTp) ? Layout::kTp : Layout::kEp))};
}

const Sequence* Scheduler::next_to_admit() const {
  return !waiting_.empty() && std::cmp_less(running_.size(), capacity_.slots) ? waiting_.front() : nullptr;
}

// At the worst: it shares no page, and each running request takes one more.
bool Scheduler::next_may_exceed(std::int64_t free_pages) const {
  const Sequence* next = next_to_admit();
  return next != nullptr && next->pages_to_start() + std::ssize(running_) > free_pages;
}

bool Scheduler::has_few_ep_pages() const {
  return capacity_.switches() && capacity_.total_pages(Layout::kEp) < with_a_tenth_free(capacity_.tp_pages);
}

bool Scheduler::has_few_tp_states() const {
  return capacity_.tp_states < std::min(capacity_.slots, capacity_.total_states(Layout::kEp));
}

// An automatic switch must not end in a shortage of pages or states, which would undo it.
std::variant<std::vector<int>, Refusal> Scheduler::owners_in_tp(SwitchKind kind) const {
  const bool has_margin = kind == SwitchKind::kAutomatic;
  const int pool_pages = tables_.pages_per_pool(Layout::kTp);
  const std::int64_t usable_pages = has_margin ? with_a_tenth_free(pool_pages) : pool_pages;
  const std::int64_t pages = tables_.pages_merged();
  if (pages > usable_pages) {
    return Refusal{std::format("tp cannot hold the live KV: {} requests have {} pages, and it holds {}{}",
                               running_.size(), pages, usable_pages, has_margin ? " with a tenth left free" : "")};
  }
  if (has_margin && next_may_exceed(pool_pages - pages)) {
    return Refusal{std::format("tp cannot hold the next request: it needs {} pages, and {} requests have {} of {}",
                               next_to_admit()->pages_to_start(), running_.size(), pages, pool_pages)};
  }
  if (const std::int64_t states = has_margin ? with_a_tenth_free(capacity_.tp_states) : capacity_.tp_states;
      has_few_tp_states() && (has_margin ? open_requests_ : std::ssize(running_)) > std::max<std::int64_t>(states, 1)) {
    return Refusal{std::format("tp cannot hold the states: {} requests run and {} wait, and it holds {}{}",
                               running_.size(), waiting_.size(), states, has_margin ? " with a tenth left free" : "")};
  }
  std::vector<int> present_owners(running_.size());
  std::ranges::transform(running_, present_owners.begin(), &Sequence::owner);
  return present_owners;
}

// There is no margin unless EP is the smaller: a queue keeps TP's pool full, so one would hold an overloaded server in
// TP.
std::variant<std::vector<int>, Refusal> Scheduler::owners_in_ep(SwitchKind kind) const {
  if (const Sequence* sequence = any_long()) {
    return Refusal{std::format("ep cannot hold a request of {} tokens: it needs {} pages, and a rank has {}",
                               sequence->ready_rows(), sequence->pages_to_start(), capacity_.ep_pages)};
  }
  if (kind == SwitchKind::kAutomatic && has_few_ep_pages()) {
    std::int64_t pages = used_pages() + std::ssize(running_);
    for (const Sequence* sequence : waiting_ | std::views::take(capacity_.slots - std::ssize(running_))) {
      pages += sequence->pages_to_start();
    }
    if (const std::int64_t usable = with_a_tenth_free(capacity_.total_pages(Layout::kEp)); pages > usable) {
      return Refusal{
          std::format("ep cannot hold the load: {} requests need {} pages, and it holds {} with a tenth left free",
                      open_requests_, pages, usable)};
    }
  }
  std::vector<Resident> residents;
  residents.reserve(running_.size() + 1);
  for (const Sequence* sequence : running_) {
    residents.push_back({.pages = tables_.page_count(sequence->slot),
                         .owner = sequence->owner,
                         .common = tables_.common_prefix(sequence->slot)});
  }
  const RankLimits limits{.ranks = capacity_.ranks,
                          .pages = tables_.pages_per_pool(Layout::kEp),
                          .slots = capacity_.has_states() ? std::min(capacity_.slots_per_rank, capacity_.ep_states)
                                                          : capacity_.slots_per_rank,
                          .pages_per_state = capacity_.pages_per_state};
  // A request that waits for TP's pages needs them on one rank, which an even spread of the others may not leave.
  if (next_may_exceed(tables_.free_pages(Layout::kTp, 0))) {
    residents.push_back({.pages = next_to_admit()->pages_to_start()});
    if (auto owners = place_on_ranks(residents, limits)) {
      owners->pop_back();
      return std::move(*owners);
    }
    residents.pop_back();
  }
  if (auto owners = place_on_ranks(residents, limits)) {
    return std::move(*owners);
  }
  return Refusal{
      std::format("ep cannot hold the live KV: {} requests with {} pages do not pack onto {} ranks of {} pages{}",
                  running_.size(), used_pages(), capacity_.ranks, limits.pages,
                  capacity_.has_states() ? std::format(" and {} states", capacity_.ep_states) : "")};
}

std::variant<PlannedSwitch, Refusal> Scheduler::plan_switch(SwitchKind kind, int layers) {
  if (auto refusal = fixed_layout_refusal(capacity_)) {
    return std::move(*refusal);
  }
  std::vector<PageAssignment> pages;
  if (!rolling()) {
    for (const Sequence* sequence : running_) {
      share_full_pages(*sequence);
    }
    auto placement = layout_ == Layout::kEp ? owners_in_tp(kind) : owners_in_ep(kind);
    if (auto* refusal = std::get_if<Refusal>(&placement)) {
      return std::move(*refusal);
    }
    std::vector<SlotOwner> owners;
    for (std::size_t index = 0; index < running_.size(); ++index) {
      Sequence& sequence = *running_[index];
      const int owner = std::get<std::vector<int>>(placement)[index];  // going to TP changes none
      slots_.reassign(std::exchange(sequence.owner, owner), owner);
      owners.push_back({.slot = sequence.slot, .owner = owner});
    }
    tables_.begin_switch(other(layout_), owners, pages);
  }
  layout_ = other(layout_);
  SwitchPlan plan = plan_move(layers);
  plan.pages = std::move(pages);
  return PlannedSwitch{.plan = std::move(plan), .requests = static_cast<int>(running_.size())};
}

SwitchPlan Scheduler::plan_move(int layers) {
  check(rolling() && layers > 0, "Both tables: a move takes some layers towards the layout aimed at");
  SwitchPlan plan{.from_tp_layers = tp_layers_};
  tp_layers_ += std::clamp(tp_layers_of(layout_, capacity_.layers) - tp_layers_, -layers, layers);
  plan.to_tp_layers = tp_layers_;

  plan.moves.reserve(used_pages() + cached_pages());
  tables_.move_prefixes(layout_, plan.moves);
  for (const Sequence* sequence : running_) {
    // The pages reserved for the rest of a prompt hold nothing yet.
    tables_.move_own_pages(sequence->slot, pages_for(sequence->cached), plan.moves);
  }
  if (const StateTables* states = tables_.states()) {
    states->move(plan.state_moves);
  }
  if (!rolling()) {
    tables_.end_switch(layout_);
  }
  return plan;
}

bool Scheduler::needs_ep_room() const {
  if (!tables_.is_live(Layout::kTp) || !capacity_.switches()) {
    return false;
  }
  const Sequence* next = next_to_admit();
  const int free_pages = tables_.free_pages(Layout::kTp, 0);
  const bool lacks_states = next != nullptr && has_few_tp_states() &&
                            std::cmp_greater(running_.size() + waiting_.size(), capacity_.tp_states);
  if (!lacks_states && std::ssize(running_) <= free_pages && !next_may_exceed(free_pages)) {
    return false;
  }
  const std::int64_t wanted =
      next != nullptr
          ? Admission(capacity_, tables_, running_, open_requests_).tp_pages_wanted(*next)
          : std::ranges::count_if(running_, [this](const Sequence* sequence) { return needs_page(*sequence); });
  return (lacks_states || wanted > free_pages) &&
         used_pages() + wanted <= with_a_tenth_free(capacity_.total_pages(Layout::kEp)) && any_long() == nullptr;
}

// It supposes that the next request shares no page.
bool Scheduler::needs_tp_room() const {
  if (!tables_.is_live(Layout::kEp) || !has_few_ep_pages()) {
    return false;
  }
  std::array<int, kMaxRanks> requests{};
  for (const Sequence* sequence : running_) {
    if (sequence->decodes() && needs_page(*sequence) && lacks_pages(Layout::kEp, sequence->owner)) {
      return true;
    }
    ++requests[sequence->owner];
  }
  const Sequence* next = next_to_admit();
  return next != nullptr && std::ranges::all_of(std::views::iota(0, capacity_.ranks), [&](int rank) {
           return next->pages_to_start() + requests[rank] > tables_.free_pages(Layout::kEp, rank);
         });
}

// It supposes that each request will go where its prefix is. Of what has yet to be prefilled, only whole prompts are
// seen to be shared.
Outlook Scheduler::outlook() const {
  Outlook outlook{.pages = tables_.pages_to_move(other(layout_))};
  const StateTables* states = tables_.states();
  if (states != nullptr) {
    outlook.pages +=
        std::int64_t{capacity_.pages_per_state} * (used_states() + states->snapshots_to_move(other(layout_)));
  }
  const auto add = [&outlook](const Sequence& sequence, int position) {
    const int rows = sequence.ready_rows() - position;
    (rows > 1 ? outlook.prefilling : outlook.decoding).add(Amounts::of(position, rows));
  };
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_set<std::size_t> prompts(&memory);
  for (const Sequence* sequence : running_) {
    add(*sequence, sequence->cached);
    if (!sequence->decodes() && tables_.shares(sequence->slot)) {
      prompts.insert(sequence->prompt_hash);
    }
  }
  // A queue that only the other layout has room for is a reason to go there.
  const int most_states = std::max(capacity_.total_states(Layout::kTp), capacity_.total_states(Layout::kEp));
  std::int64_t slots =
      (states != nullptr ? std::min(capacity_.slots, most_states) : capacity_.slots) - std::ssize(running_);
  std::int64_t pages = std::max(capacity_.total_pages(Layout::kTp), capacity_.total_pages(Layout::kEp)) - used_pages();
  for (auto next = waiting_.begin(); next != waiting_.end() && --slots >= 0; ++next) {
    const Sequence& sequence = **next;
    const PrefixPath path = sequence.search(tables_.tree());
    int shared = 0;
    int in_use = 0;
    for (int owner = 0; !path.empty() && owner < (tables_.is_live(Layout::kEp) ? capacity_.ranks : 1); ++owner) {
      const int found = tables_.pages_found(path, owner);
      shared = std::max(shared, found);
      in_use = std::max(in_use, tables_.pages_in_use(path.first(found), layout_, owner));
    }
    if (in_use < sequence.prompt_pages && !prompts.insert(sequence.prompt_hash).second) {
      in_use = sequence.prompt_pages;
      shared = std::max(shared, in_use);
    }
    pages -= sequence.pages_to_start() - in_use;
    if (pages < 0) {
      break;
    }
    add(sequence, shared * kPageTokens);
  }
  return outlook;
}

}  // namespace moebius
