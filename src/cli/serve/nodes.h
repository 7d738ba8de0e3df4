// A server of several processes, which a launcher has started: joining them, starting together, and failing together.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "launch/launch.h"
#include "network/agreement.h"

namespace moebius {

struct NodeOptions {
  bool joins = true;
  double silence_seconds = 10.0;
  Facts flags;  // as given, less those that may differ between machines
};

// Null if no launcher started several processes. Throws an Error if they cannot be one server. It forks, so call it
// before starting any thread.
std::unique_ptr<Network> join_processes(const NodeOptions& options);

// Every process calls these two. They throw an Error on all if any differs from the leader.
void agree_on_launch(Network& network, const NodeOptions& options, const LaunchOptions& launch);
// As fetch_model.
std::filesystem::path fetch_model_together(Network& network, LaunchOptions& launch, const MemoryLimits& limits);

// Fails the network, and ends this process once the leader has had time to answer its clients: a launcher may kill all
// the processes as soon as one ends.
[[noreturn]] void fail_together(Network& network, const std::string& cause);

}  // namespace moebius
