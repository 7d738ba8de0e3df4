// How a process finds the others: through the launcher that started them all, or at the address that it is given.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "network/agreement.h"
#include "network/socket.h"

namespace moebius {

// The time that the leader gets to tell its clients of a failure.
inline constexpr std::chrono::seconds kLeadersNotice(2);

struct NodeOptions {
  int nodes = 1;  // more leave any launcher out of it
  int node = 0;
  std::optional<Address> leader;
  bool joins_launcher = true;
  bool allows_unauthenticated = false;
  std::optional<double> join_seconds;
  double silence_seconds = 10.0;
  Facts flags;                // as given, less those that may differ between machines
  bool has_api_keys = false;  // then a node must not be easier to become than a client
  bool drains = false;        // whether the leader winds down in order when any process is told to stop
};

// Null if this process is alone. Throws an Error if they cannot be one deployment. It may fork.
std::unique_ptr<Network> join_processes(const NodeOptions& options);

}  // namespace moebius
