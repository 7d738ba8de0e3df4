// What a server's routes work with.
#pragma once

#include <atomic>
#include <memory>

#include "engine/engine.h"
#include "server/abort_registry.h"
#include "server/monitor/history.h"
#include "server/admin/sleep_options.h"
#include "server/monitor/metrics.h"
#include "frontend/generation/queue_limit.h"
#include "frontend/model/served_model.h"
#include "frontend/generation/workers.h"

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
