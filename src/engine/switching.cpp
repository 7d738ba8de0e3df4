// The loop's part in a switch: deciding on one, feeding its moves in among the steps, and reporting it.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <format>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "engine/calibrate.h"
#include "engine/loop.h"

namespace moebius {
namespace {

constexpr double kReturnRetrySeconds = 0.25;

void log_calibration(const Calibration& calibration, double seconds) {
  std::string times;
  const std::vector<TimedStep>& tp = calibration.of(Layout::kTp).decodes;
  for (std::size_t i = 0; i < tp.size(); ++i) {
    times += std::format("{} {}: {:.2f}/{:.2f}", i == 0 ? "" : ",", tp[i].work.all.decodes, tp[i].seconds * 1e3,
                         calibration.of(Layout::kEp).decodes[i].seconds * 1e3);
  }
  spdlog::info("Calibrated in {:.1f} s; a step's ms in tp/ep at batch{}; noise {:.1f}%", seconds, times,
               calibration.noise * 100);
}

void log_switch(const SwitchReport& report) {
  constexpr double kMebibyte = 1 << 20;
  const SwitchCost& cost = report.cost;
  spdlog::info(
      "{} to {} ({}): {} requests, {:.1f} MiB of weights and {:.1f} MiB of KV moved in {:.2f} ms "
      "(plan {:.2f}, tables {:.2f}, weights {:.2f}, KV {:.2f}){}",
      report.from == report.to ? "turned back" : "switched", name(report.to), report.reason, report.requests,
      static_cast<double>(cost.weight_bytes) / kMebibyte, static_cast<double>(cost.kv_bytes) / kMebibyte,
      report.total_seconds * 1e3, report.plan_seconds * 1e3, cost.tables_seconds * 1e3, cost.weights_seconds * 1e3,
      cost.kv_seconds * 1e3,
      report.moves == 1 ? "" : std::format(", in {} moves over {:.1f} ms", report.moves, report.elapsed_seconds * 1e3));
}

}  // namespace

// On one rank the layouts are the same computation.
void Engine::Loop::start_policy() {
  if (!capacity().switches() || capacity().ranks == 1) {
    return;
  }
  policy_.emplace(options_.policy, [this] {
    spdlog::info("Timing both layouts, for the switch policy");
    const double start_seconds = now_seconds();
    Calibration calibration = calibrate(ranks_, *watchdog_, status_.layout);
    log_calibration(calibration, now_seconds() - start_seconds);
    return calibration;
  });
  status_.thresholds = policy_->rule().thresholds();
  spdlog::info("Switch policy: {}", policy_->rule().description());
}

void Engine::Loop::consult_policy() {
  if (!policy_ || scheduler_.load() == 0) {
    return;
  }
  policy_->rule().observe_load(scheduler_.load());
  if (!policy_decides()) {
    return;
  }
  if (const auto reason = policy_->reason_to_leave(scheduler_.layout(), scheduler_.outlook(), now_seconds())) {
    switch_by_policy(*reason, options_.switch_mode);
  }
}

bool Engine::Loop::switch_by_policy(const std::string& reason, SwitchMode mode) {
  const std::optional<Refusal> refusal = begin_switch(SwitchKind::kAutomatic, reason, mode);
  if (!refusal) {
    return true;
  }
  policy_->on_refusal(now_seconds());
  if (!std::exchange(refusal_logged_, true)) {
    spdlog::warn("staying in {} although {}: {}; retrying quietly after each cooldown", name(scheduler_.layout()),
                 reason, refusal->reason);
  }
  return false;
}

void Engine::Loop::set_layout(LayoutCommand& command) {
  std::optional<Refusal> refusal;
  if (!command.layout) {
    refusal = fixed_layout_refusal(capacity());
  } else if (*command.layout != scheduler_.layout()) {
    refusal = status_.released.weights || status_.released.kv_cache
                  ? Refusal{"the engine's memory has been released; take it back first"}
                  : begin_switch(SwitchKind::kForced, "requested", runs() ? options_.switch_mode : SwitchMode::kPaused);
  }
  if (!refusal) {
    pin_ = command.layout;
    status_.pinned = pin_.has_value();
  }
  publish();
  if (!refusal && command.layout && !switches_.empty()) {
    switches_.back().waiters.push_back(std::move(command.done));
  } else {
    command.done(refusal ? std::optional(refusal->reason) : std::nullopt);
  }
}

// With no forecast it is one layer, to learn how long a layer takes with the KV that there is now.
int Engine::Loop::layers_in_first_move() {
  const auto forecast = policy_ ? policy_->rule().forecast(scheduler_.layout(), scheduler_.outlook()) : std::nullopt;
  return forecast ? layers_in_move(*forecast, capacity().layers) : 1;
}

std::optional<Refusal> Engine::Loop::begin_switch(SwitchKind kind, const std::string& reason, SwitchMode mode) {
  await_move_slot();
  const double start_seconds = now_seconds();
  const Layout from = scheduler_.layout();
  const bool turns_back = scheduler_.rolling();
  const bool is_busy = scheduler_.load() > 0;
  auto outcome =
      scheduler_.plan_switch(kind, mode == SwitchMode::kRolling && is_busy ? layers_in_first_move() : kEveryLayer);
  if (auto* refusal = std::get_if<Refusal>(&outcome)) {
    return std::move(*refusal);
  }
  auto& planned = std::get<PlannedSwitch>(outcome);
  if (!turns_back) {
    switches_.push_back({.report = {.from = from, .requests = planned.requests},
                         .start_seconds = start_seconds,
                         .pages = pages_of(planned.plan, capacity())});
  }
  OpenSwitch& open = switches_.back();
  open.first_layers = std::abs(planned.plan.to_tp_layers - planned.plan.from_tp_layers);
  open.has_turned = turns_back;
  open.report.to = scheduler_.layout();
  open.report.reason = reason;
  launch_move(std::move(planned.plan), start_seconds);

  for (const DoneCallback& done : std::exchange(open.waiters, {})) {
    done(std::format("the switch to {} was turned back ({})", name(from), reason));
  }
  refusal_logged_ = false;
  if (policy_ && is_busy) {  // a switch that holds nobody up is no reason to delay the next
    policy_->on_switch(start_seconds);
  }
  return std::nullopt;
}

// A request that no rank of EP can hold overrules the policy and the pin, for as long as it is open.
void Engine::Loop::follow_long_requests() {
  if (scheduler_.needs_tp() && scheduler_.layout() == Layout::kEp) {
    await_move_slot();  // first, since it may apply steps
    if (scheduler_.needs_tp() && (scheduler_.rolling() || scheduler_.make_room_in_tp())) {
      check(!begin_switch(SwitchKind::kForced, "a request is too long for ep", SwitchMode::kPaused),
            "TP takes the requests that room was made for");
    }
  } else if (is_off_pin() && (scheduler_.load() == 0 || now_seconds() >= next_return_seconds_)) {
    if (begin_switch(SwitchKind::kForced, "pinned", options_.switch_mode)) {
      next_return_seconds_ = now_seconds() + kReturnRetrySeconds;
    }
  }
}

// A shortage of room lasts until the old layout's table is given up, so it ends a switch at once, or forces a whole
// one.
void Engine::Loop::move_before_step() {
  follow_long_requests();
  const auto is_short = [this](Layout layout) {
    return layout == Layout::kTp ? scheduler_.needs_ep_room() : scheduler_.needs_tp_room();
  };
  if (const Layout layout = scheduler_.layout();
      policy_decides() && policy_->may_retry(now_seconds()) && is_short(layout) &&
      switch_by_policy(std::format("{} is short of pages{}", name(layout),
                                   layout == Layout::kTp && capacity().has_states() ? " or states" : ""),
                       SwitchMode::kPaused)) {
    policy_->on_shortage(now_seconds());
  }
  const bool must_end = scheduler_.rolling() && (scheduler_.load() == 0 || is_short(other(scheduler_.layout())) ||
                                                 (scheduler_.layout() == Layout::kTp && scheduler_.needs_tp()));
  const bool follows_move = !in_flight_.empty() && std::holds_alternative<MoveInFlight>(in_flight_.back());
  if (scheduler_.rolling() && (must_end || !follows_move)) {
    await_move_slot();
    const double start_seconds = now_seconds();
    launch_move(scheduler_.plan_move(must_end ? kEveryLayer : layers_to_move()), start_seconds);
  }
}

int Engine::Loop::layers_to_move() const {
  const OpenSwitch& open = switches_.back();
  const int layers = capacity().layers;
  return open.layer_seconds
             ? layers_in_move({.step_seconds = last_step_seconds_, .switch_seconds = *open.layer_seconds * layers},
                              layers)
             : open.first_layers;
}

void Engine::Loop::await_move_slot() {
  const auto is_move = [](const auto& item) { return std::holds_alternative<MoveInFlight>(item); };
  while (std::ranges::count_if(in_flight_, is_move) == RankGroup::kMaxMovesInFlight) {
    collect_next();
  }
}

void Engine::Loop::launch_move(SwitchPlan plan, double plan_start_seconds) {
  SwitchReport& report = switches_.back().report;
  ++report.moves;
  report.plan_seconds += now_seconds() - plan_start_seconds;
  in_flight_.emplace_back(
      MoveInFlight{.layers = std::abs(plan.to_tp_layers - plan.from_tp_layers), .ends_switch = !scheduler_.rolling()});
  ranks_.launch_move(std::move(plan));
}

void Engine::Loop::collect_move(const MoveInFlight& move) {
  const SwitchCost cost = watchdog_->watch([this] { return ranks_.collect_move(); });
  switches_.front().report.cost += cost;
  switches_.front().layer_seconds = cost.moving_seconds() / move.layers;
  if (!move.ends_switch) {
    return;
  }
  OpenSwitch ended = std::move(switches_.front());
  switches_.pop_front();
  SwitchReport& report = ended.report;
  report.total_seconds = report.plan_seconds + report.cost.tables_seconds + report.cost.moving_seconds();
  report.elapsed_seconds = now_seconds() - ended.start_seconds;
  log_switch(report);
  if (policy_ && !ended.has_turned) {
    policy_->rule().observe_switch(report.to, {ended.pages, report.cost.weights_seconds, report.cost.kv_seconds});
  }
  status_.layout = report.to;
  status_.last_switch = std::move(report);
  ++status_.switches;
  publish();
  if (options_.on_switch) {
    options_.on_switch(*status_.last_switch);
  }
  for (const DoneCallback& done : ended.waiters) {
    done(std::nullopt);
  }
}

}  // namespace moebius
