// Starts the engines that a benchmark compares. One must be gone before the next starts: each takes all the memory.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/replay.h"
#include "cli/report.h"
#include "launch/launch.h"

namespace moebius {

// The layout of a system of ComparisonOptions, if it has only one.
std::optional<Layout> static_layout(const std::string& system);

// The order in which to run them, so that the others can be compared with the static ones as they come.
std::vector<std::string> statics_first(std::vector<std::string> systems);

// Cards that exchange directly need no NCCL, so their owner may have none.
std::unique_ptr<Backend> make_collective_if_possible(const LaunchOptions& launch);

class Systems {
 public:
  // Fetches the model, and opens the report by naming the benchmark and the hardware.
  Systems(LaunchOptions launch, const std::string& benchmark, Report& report);

  [[nodiscard]] LaunchOptions& launch() { return launch_; }
  [[nodiscard]] const ModelSpec& model() const { return model_; }
  [[nodiscard]] bool has_graphs() const { return has_graphs_; }

  [[nodiscard]] std::unique_ptr<Backend> make_hardware() const { return make_backend(launch_.device, launch_.backend); }
  // With the transport that this kind of transfer has in earnest: a staged one takes NCCL if each rank has a card.
  [[nodiscard]] std::unique_ptr<Backend> make_hardware_for(Transfer transfer) const;
  [[nodiscard]] std::unique_ptr<Engine> start(const std::string& system) const;

 private:
  LaunchOptions launch_;
  ModelSpec model_;
  bool has_graphs_ = false;
  bool has_card_for_each_rank_ = false;
};

TokenProgress show_tokens(const std::string& job);

}  // namespace moebius
