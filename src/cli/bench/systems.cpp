#include "cli/bench/systems.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/error.h"
#include "launch/progress_display.h"

namespace moebius {

std::optional<Layout> static_layout(const std::string& system) {
  for (const Layout layout : kLayouts) {
    if (system == name(layout)) {
      return layout;
    }
  }
  return std::nullopt;
}

std::vector<std::string> statics_first(std::vector<std::string> systems) {
  std::ranges::stable_partition(systems, [](const std::string& system) { return static_layout(system).has_value(); });
  return systems;
}

std::unique_ptr<Backend> make_collective_if_possible(const LaunchOptions& launch) {
  BackendOptions collective = launch.backend;
  collective.transport = Transport::kCollective;
  try {
    return launch.backend_maker(launch.device, collective);
  } catch (const Error& error) {
    if (collective.network != nullptr) {
      throw;
    }
    spdlog::warn("a staged transfer goes without NCCL: {}", error.what());
  }
  return launch.backend_maker(launch.device, launch.backend);
}

Systems::Systems(LaunchOptions launch, const std::string& benchmark, Report& report) : launch_(std::move(launch)) {
  const int asked = launch_.backend.ranks;
  if (launch_.backend.network == nullptr && (asked == 0 ? default_ranks(launch_.device) : asked) == 1) {
    throw Error("on one rank the layouts are the same; pass --ranks 2, 4 or 8, which may share a card");
  }
  const auto [backend, folder] = prepare_launch(launch_);
  model_ = read_model_spec(folder, launch_.model_options());
  if (backend->ranks() == 1) {
    throw Error("TP cannot split this model's heads, so there are no layouts to compare; time it with `bench step`");
  }
  has_graphs_ = backend->has_graphs();
  has_card_for_each_rank_ = backend->has_card_for_each_rank();
  report.say(backend->description());
  report.set("benchmark", benchmark);
  report.set("hardware", backend->description());
  report.set("model", launch_.model);
  report.set("layers", model_.layers);
}

std::unique_ptr<Backend> Systems::make_hardware_for(Transfer transfer) const {
  const bool wants_links =
      transfer != Transfer::kDirect && has_card_for_each_rank_ && launch_.backend.transport == Transport::kAuto;
  return wants_links ? make_collective_if_possible(launch_) : make_hardware();
}

std::unique_ptr<Engine> Systems::start(const std::string& system) const {
  EngineOptions options = launch_.engine;
  if (const std::optional<Layout> layout = static_layout(system)) {
    options.runtime.deployment.first_layout = *layout;
    options.runtime.deployment.switching = false;
  } else if (const std::optional<PolicyKind> kind = policy_named(system)) {
    options.policy = {.kind = kind};
  }
  return std::make_unique<Engine>(make_hardware(), model_, std::move(options));
}

TokenProgress show_tokens(const std::string& job) { return std::bind_front(make_progress_display("tokens"), job); }

}  // namespace moebius
