// How nodes find each other without a launcher. They may start in any order. Each registers with node 0, which turns
// away those that do not belong and goes on waiting; once all are there, every pair connects.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "network/agreement.h"
#include "network/socket.h"
#include "network/wire.h"

namespace moebius {

struct Rendezvous {
  int nodes = 1;
  int node = 0;
  Address leader;  // where node 0 listens
  double timeout_seconds = 0.0;

  // These must be the same on every node.
  std::string key;
  std::string version;
  Facts flags;

  std::function<void(const std::string&)> note = [](const std::string&) {};
  std::function<void(const std::string&)> warn = note;
};

// Throws an Error if this node is refused, or if not all have come in time.
std::unique_ptr<Wire> meet(const Rendezvous& rendezvous);

}  // namespace moebius
