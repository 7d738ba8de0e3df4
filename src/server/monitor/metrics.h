// What GET /metrics tells Prometheus, under vLLM's names where it has one. docs/deployment.md lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/engine.h"
#include "http/server.h"

namespace moebius {

// Any thread may call it.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void observe_queue_time(double seconds);
  void observe_first_token(double seconds);
  void observe_token_gap(double seconds);
  void observe_finish(Finish finish, double seconds, std::int64_t prompt_tokens, std::int64_t generated_tokens);
  void observe_switch(const SwitchReport& report);
  // `route` must be one of a fixed few, never a client's text: each makes a series for good.
  void count_reply(std::string_view route, const HttpOutcome& outcome);

  // In Prometheus's text format.
  [[nodiscard]] std::string text(const std::string& model_name, const Engine& engine) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace moebius
