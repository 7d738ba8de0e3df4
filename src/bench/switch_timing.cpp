#include "bench/switch_timing.h"

#include <algorithm>
#include <format>
#include <span>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "bench/statistics.h"
#include "schedule/scheduler.h"

namespace moebius {
namespace {

constexpr int kOrdinarySteps = 9;

// One step, which is never run, admits every request and counts its prompt as cached.
void admit_requests(Scheduler& scheduler, const Capacity& capacity, int requests, double occupancy) {
  const int packable_pages = capacity.ep_pages / ceil_div(requests, capacity.ranks);
  const int pages = std::min(static_cast<int>(occupancy * capacity.tp_pages / requests), packable_pages);
  const int tokens = std::min(pages * kPageTokens, capacity.max_request_tokens);
  std::vector<Output> outputs;
  for (int id = 1; id <= requests && tokens > 2; ++id) {
    // No two prompts are alike, so that no page is shared.
    scheduler.add(id, {.prompt = std::vector<TokenId>(tokens - 2, id), .max_tokens = 2}, outputs);
  }
  scheduler.plan_step();
}

}  // namespace

std::array<SwitchTiming, 2> time_switches(RankGroup& ranks, int requests, double occupancy, int rounds,
                                          bool prefix_cache) {
  Capacity capacity = ranks.capacity();
  capacity.tp_step_tokens = capacity.tp_pages * kPageTokens;
  Scheduler scheduler(capacity, Layout::kTp, prefix_cache);
  requests = std::min({requests, capacity.slots, static_cast<int>(occupancy * capacity.tp_pages)});
  requests = capacity.has_states() ? std::min(requests, capacity.tp_states) : requests;
  if (requests > 0) {
    admit_requests(scheduler, capacity, requests, occupancy);
  }

  std::array<std::vector<SwitchTiming>, 2> timings;
  for (int turn = 0; turn < 2 * (1 + rounds); ++turn) {
    const double start_seconds = now_seconds();
    auto planned = std::get<PlannedSwitch>(scheduler.plan_switch(SwitchKind::kForced));
    SwitchTiming timing{.requests = planned.requests,
                        .occupancy = static_cast<double>(scheduler.used_pages()) / capacity.tp_pages,
                        .plan_seconds = now_seconds() - start_seconds};
    timing.cost = ranks.run_switch(std::move(planned.plan));
    if (turn >= 2) {
      timings[static_cast<int>(scheduler.layout())].push_back(timing);
    }
  }
  for (std::vector<SwitchTiming>& some : timings) {
    std::ranges::sort(some, {}, [](const SwitchTiming& timing) {
      return timing.plan_seconds + timing.cost.tables_seconds + timing.cost.moving_seconds();
    });
  }
  return {timings[0][rounds / 2], timings[1][rounds / 2]};
}

std::array<SwitchGap, 2> time_gaps(Engine& engine, const Load& load) {
  // A switch is over within a step a layer, behind the steps that were in flight.
  const int switch_steps = engine.model().layers + (2 * RankGroup::kMaxStepsInFlight);
  const int period = kOrdinarySteps + switch_steps;
  std::array<SwitchGap, 2> results;
  std::vector<double> gaps;  // [step]: from its token to the next
  double last_seconds = 0.0;
  const auto target_in = [&](int step) { return step < 2 * period ? Layout::kEp : Layout::kTp; };

  decode_together(engine, Layout::kTp, load, (2 * period) + kOrdinarySteps, [&](int step) {
    if (const double before = std::exchange(last_seconds, now_seconds()); step > 0) {
      gaps.push_back(last_seconds - before);
    }
    if (step % period == kOrdinarySteps && step < 2 * period) {
      engine.set_layout(target_in(step + period), [](const std::optional<std::string>& /*refusal*/) {});
    } else if (step > 0 && step % period == 0) {
      results[static_cast<int>(target_in(step))].report = engine.status().last_switch.value_or(SwitchReport{});
    }
  });

  for (const Layout to : kLayouts) {
    SwitchGap& result = results[static_cast<int>(to)];
    if (result.report.to != to || result.report.moves == 0) {
      throw Error(std::format("{} requests of {} tokens do not fit both layouts", load.requests, load.prompt_tokens));
    }
    const std::span<const double> around = std::span(gaps).subspan(to == Layout::kEp ? 0 : period);
    result.step_before_seconds = quantile(around.first(kOrdinarySteps), 0.5);
    result.longest_gap_seconds = std::ranges::max(around.subspan(kOrdinarySteps, switch_steps));
    result.step_after_seconds = quantile(around.subspan(period, kOrdinarySteps), 0.5);
  }
  return results;
}

}  // namespace moebius
