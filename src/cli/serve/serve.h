// `moebius serve`: from a model's name to a running server, and back down on a signal or a failure.
#pragma once

#include <string>
#include <vector>

#include "cli/nodes/joining.h"
#include "launch/launch.h"
#include "server/server.h"

namespace moebius {

struct ServeOptions {
  LaunchOptions launch;
  std::vector<std::string> served_model_names;  // replies have the first
  std::string host = "127.0.0.1";
  int port = 8000;
  ServerOptions server;            // the environment gives the keys that it lacks
  double shutdown_seconds = 25.0;  // within the 30 that Kubernetes allows by default
  NodeOptions nodes;
};

// Returns after SIGINT or SIGTERM, and throws if the server cannot start. If its engine fails, it ends the process with
// status 1: a stuck rank could never be joined. Across nodes, every process calls it.
void serve(const ServeOptions& options);

}  // namespace moebius
