// Counting the experts' tokens and swapping their slots, on all the ranks.
#include <algorithm>
#include <utility>

#include "runtime/rank_state.h"

namespace moebius {

const ExpertSlots& RankGroup::expert_slots() const { return state_->slots; }

void RankGroup::launch_balancing(BalancePlan plan) {
  State& state = *state_;
  check(!state.balancing, "experts are balanced by one plan at a time");
  const auto exists = [&](int slot) { return slot >= 0 && slot < state.slots.experts(); };
  for (const auto [one, other] : plan.swaps) {
    check(deployment().model.has_experts(plan.layer) && exists(one) && exists(other) && one != other,
          "a swap is between two slots that exist");
  }
  state.announce(RankCall::kLaunchBalancing, plan.layer, plan.swaps);

  apply_swaps(plan.swaps, state.slots[plan.layer]);
  const Layout layout = plan.layer < state.tp_layers ? Layout::kTp : Layout::kEp;
  state.balancing = state.threads.post(
      [&state, layout, plan = std::move(plan)](int rank) { state.swapper(rank).launch(plan, layout, state.slots); });
}

BalanceResult RankGroup::collect_balancing() {
  State& state = *state_;
  if (!state.balancing) {
    throw Error("no balancing has been launched");
  }
  state.announce(RankCall::kCollectBalancing);
  BalanceResult result{.tokens = {state.slots.layers(), state.slots.experts()}};
  state.threads.wait(*state.balancing, [&](int rank) { state.swapper(rank).collect(result); });
  state.balancing.reset();

  Network* network = state.network;
  if (network != nullptr && !network->leads()) {
    network->send(0, Channel::kMoves, make_message(result.seconds, result.tokens.all()));
  }
  for (int process = 1; network != nullptr && network->leads() && process < network->size(); ++process) {
    MessageReader reader(network->receive(process, Channel::kMoves));
    result.seconds = std::max(result.seconds, reader.read<double>());
    result.tokens.add<std::uint32_t>(reader.read<std::vector<std::uint32_t>>());
  }
  return result;
}

}  // namespace moebius
