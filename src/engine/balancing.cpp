// The loop's part in balancing the experts: feeding the balancer's plans in among the steps.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "engine/loop.h"

namespace moebius {

// Calibration's steps are made up, so where they went is no load.
void Engine::Loop::start_balancing() {
  if (policy_ && model_.experts > 0) {
    ranks_.launch_balancing({});
    watchdog_->watch([this] { return ranks_.collect_balancing(); });
  }
  status_.expert_load = balancer_.load();
}

// It waits for a switch, which has the time between steps to itself.
void Engine::Loop::balance_before_step() {
  const auto is_balancing = [](const auto& item) { return std::holds_alternative<BalancingInFlight>(item); };
  if (!switches_.empty() || std::ranges::any_of(in_flight_, is_balancing)) {
    return;
  }
  const bool is_idle = scheduler_.load() == 0 && in_flight_.empty();
  if (std::optional<BalancePlan> plan = balancer_.plan(scheduler_.layout(), is_idle)) {
    if (!plan->swaps.empty()) {
      spdlog::debug("swapping {} pairs of experts in layer {}", plan->swaps.size(), plan->layer);
    }
    in_flight_.emplace_back(BalancingInFlight{});
    ranks_.launch_balancing(std::move(*plan));
  }
}

void Engine::Loop::collect_balancing() {
  balancer_.observe(watchdog_->watch([this] { return ranks_.collect_balancing(); }));
  status_.expert_load = balancer_.load();
  publish();
}

}  // namespace moebius
