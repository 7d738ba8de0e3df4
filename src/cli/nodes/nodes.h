// A command that spans several processes: starting together, and failing together.
#pragma once

#include <functional>
#include <string>

#include "cli/nodes/joining.h"
#include "launch/launch.h"

namespace moebius {

// Runs `command` in the first process or the only one, and has the others follow it. It sets the network in `launch`
// before that. If there are several, an error anywhere ends them all. Call it before starting any thread.
void run_across_nodes(const NodeOptions& options, LaunchOptions& launch, const std::function<void()>& command);

// Has a failure of the network end this process soon. The engine is told the cause; without one, it is logged.
void watch_network(Network& network, Engine* engine);

// Fails the network, and ends this process once the leader has had time to answer its clients: a launcher may kill all
// the processes as soon as one ends.
[[noreturn]] void fail_together(Network& network, const std::string& cause);

}  // namespace moebius
