#include "cli/serve/serve.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "cli/nodes/nodes.h"
#include "cli/serve/stopping.h"
#include "launch/logging.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

constexpr auto kDrainChecks = std::chrono::milliseconds(10);
// After a failure the port stays open for a moment, so that clients and probes learn the cause.
constexpr auto kFailureNotice = std::chrono::seconds(1);

void drain(Server& server, const Engine& engine, double seconds) {
  server.begin_drain();
  spdlog::info("draining: waiting up to {:g} s for {} open requests", seconds, server.open_requests());
  const double deadline = now_seconds() + seconds;
  const auto has_failed = [&] { return engine.status().failure || is_orphaned(); };
  while (server.open_requests() > 0 && now_seconds() < deadline && !has_failed()) {
    std::this_thread::sleep_for(kDrainChecks);
  }
  if (const int left = server.open_requests(); left > 0 && !has_failed()) {
    spdlog::warn("ending {} requests that outlasted --shutdown-timeout", left);
  }
}

// Without destructors or exit handlers, which would wait for the ranks or their driver.
[[noreturn]] void exit_after_failure(Server& server, const std::string& cause) {
  spdlog::error("the engine failed: {}", cause);
  std::this_thread::sleep_for(kFailureNotice);
  server.stop();
  std::_Exit(EXIT_FAILURE);
}

std::optional<std::string> key_in_variable(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

ServerOptions with_keys_from_environment(ServerOptions options) {
  AccessOptions& access = options.access;
  for (const char* variable : {"MOEBIUS_API_KEY", "VLLM_API_KEY"}) {
    if (const auto key = key_in_variable(variable); key && access.api_keys.empty()) {
      access.api_keys.push_back(*key);
    }
  }
  if (!access.admin_api_key) {
    access.admin_api_key = key_in_variable("MOEBIUS_ADMIN_API_KEY");
  }
  return options;
}

std::string url_of(const ServeOptions& options, int port) {
  const std::string host = options.host.find(':') == std::string::npos ? options.host : "[" + options.host + "]";
  return fmt::format("{}://{}:{}", options.server.tls.certificate.empty() ? "http" : "https", host, port);
}

void name_model(ServedModel& model, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    model.other_names.push_back(to_valid_utf8(name));
  }
  if (!names.empty()) {
    model.name = to_valid_utf8(names.front());
    std::erase(model.other_names, model.name);
  }
}

// The only process, or the first of several.
void lead(const ServeOptions& options, LaunchOptions launch) {
  validate(launch.chat);
  Network* network = launch.backend.network;
  ServerOptions server_options = with_keys_from_environment(options.server);
  server_options.nodes = network == nullptr ? 1 : network->topology_of(network->size()).nodes();
  Server server(options.host, options.port, server_options);
  const std::string url = url_of(options, server.port());
  spdlog::info("listening on {} while the model loads", url);

  launch.engine.on_switch = server.switch_listener();
  launch.engine.on_failure = [network](const std::string& cause) {
    exit_in_failure_within(kFailureExitSeconds);
    if (network != nullptr) {
      network->fail(cause);
    }
    request_stop(0);
  };
  auto [backend, folder] = prepare_launch(launch);
  ServedModel model = read_served_model(to_valid_utf8(launch.model), folder, launch.model_options(), launch.chat);
  name_model(model, options.served_model_names);
  if (!model.tokenizer) {
    spdlog::warn("the model has no tokenizer.json: prompts must be token ids, and replies have no text");
  }
  if (launch.engine.policy != PolicyOptions{} &&
      (backend->ranks() == 1 || !launch.engine.runtime.deployment.switching)) {
    spdlog::warn("the switch policy has no effect {}", backend->ranks() == 1 ? "on one rank" : "with --no-switching");
  }

  std::unique_ptr<Engine> owned_engine;
  try {
    owned_engine = std::make_unique<Engine>(std::move(backend), model.spec, std::move(launch.engine));
  } catch (...) {
    exit_in_failure_within(kFailureExitSeconds);  // the driver's exit handlers may wait for a stuck rank
    throw;
  }
  Engine& engine = *owned_engine;
  allow_orderly_stop();
  spdlog::info("ready: serving {:?} on {}", model.name, url);
  server.open(std::move(owned_engine), std::move(model));
  if (network != nullptr) {
    watch_network(*network, &engine);
  }

  if (wait_for_stop() == SIGTERM) {
    drain(server, engine, options.shutdown_seconds);
  }
  if (const auto failure = engine.status().failure) {
    exit_after_failure(server, *failure);
  }
  if (network != nullptr && is_orphaned()) {
    const std::string cause = "the launcher has ended the job, as it does when one of the processes dies";
    network->fail(cause);
    exit_after_failure(server, cause);
  }
  spdlog::info("stopping");
  // A worker cannot be interrupted inside the tokenizer or llguidance, and nobody awaits its result any more.
  exit_in_success_within(kStopExitSeconds);
  if (network != nullptr) {
    watch_network(*network, nullptr);
  }
}

}  // namespace

void serve(const ServeOptions& options) {
  log_to_standard_error(options.launch.log_level);
  NodeOptions nodes = options.nodes;
  nodes.drains = true;
  const auto access = with_keys_from_environment(options.server).access;
  nodes.has_api_keys = !access.api_keys.empty() || access.admin_api_key;
  LaunchOptions launch = options.launch;
  run_across_nodes(nodes, launch, [&] { lead(options, launch); });
}

}  // namespace moebius
