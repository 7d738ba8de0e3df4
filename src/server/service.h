// What a server's routes work with.
#pragma once

#include <atomic>
#include <memory>

#include "engine/engine.h"
#include "frontend/generation/queue_limit.h"
#include "frontend/generation/workers.h"
#include "frontend/model/served_model.h"
#include "frontend/responses/store.h"
#include "server/abort_registry.h"
#include "server/admin/trainer_options.h"
#include "server/monitor/history.h"
#include "server/monitor/metrics.h"

namespace moebius {

class TrainerLinks;

struct Service {
  Service(int max_queued_requests, TrainerOptions options, const ResponseStoreOptions& store, int node_count)
      : nodes(node_count), training(options), queue(max_queued_requests), responses(store) {}

  const int nodes;
  const TrainerOptions training;
  Metrics metrics;
  History history;
  QueueLimit queue;
  AbortRegistry registry;
  ResponseStore responses;
  Workers workers;
  std::shared_ptr<TrainerLinks> trainers;
  std::atomic<bool> draining = false;

  std::atomic<bool> loaded = false;  // the two below may be used only once it is set
  ServedModel model;
  std::unique_ptr<Engine> engine;
};

}  // namespace moebius
