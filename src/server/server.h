// The HTTP server in front of one engine. docs/api.md and docs/deployment.md describe its routes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/engine.h"
#include "frontend/model/served_model.h"
#include "frontend/responses/store.h"
#include "http/limits.h"
#include "http/tls.h"
#include "server/access.h"
#include "server/admin/trainer_options.h"

namespace moebius {

struct ServerOptions {
  AccessOptions access;
  int max_queued_requests = 16'384;
  bool log_requests = true;
  double log_interval_seconds = 10.0;  // between throughput lines; 0 for none
  HttpLimits http;
  TlsFiles tls;
  TrainerOptions training;
  ResponseStoreOptions response_store;
  int nodes = 1;  // that its ranks are on
};

class Server {
 public:
  // Listens at once, so that a busy port fails before a model is loaded. Most routes answer 503 until open().
  Server(const std::string& host, int port, const ServerOptions& options = {});
  // Stops, and then destroys the engine.
  ~Server();

  [[nodiscard]] int port() const;

  // For the EngineOptions::on_switch of the engine that open() is to get.
  [[nodiscard]] std::function<void(const SwitchReport&)> switch_listener();
  // Call once.
  void open(std::unique_ptr<Engine> engine, ServedModel model);

  // From now on /health and new work get 503, while open requests run on.
  void begin_drain();
  // Those that were accepted, and whose replies have not been sent in full.
  [[nodiscard]] int open_requests() const;
  // Ends open requests with an error, and closes the port. It does not wait for the engine, which may be stuck.
  void stop();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace moebius
