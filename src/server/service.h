// What a server's routes work with.
#pragma once

#include <atomic>
#include <memory>

#include "engine/engine.h"
#include "server/abort_roster.h"
#include "server/history.h"
#include "server/lending_options.h"
#include "server/metrics.h"
#include "server/queue_limit.h"
#include "server/served_model.h"
#include "server/workers.h"

namespace moebius {

struct Service {
  Service(int max_queued_requests, LendingOptions options) : lending(options), queue(max_queued_requests) {}

  const LendingOptions lending;
  Metrics metrics;
  History history;
  QueueLimit queue;
  AbortRoster roster;
  Workers workers;
  std::atomic<bool> draining = false;

  std::atomic<bool> loaded = false;  // the two below may be used only once it is set
  ServedModel model;
  std::unique_ptr<Engine> engine;
};

}  // namespace moebius
