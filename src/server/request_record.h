// Follows one HTTP request for those who run the server: its place in the queue, its metrics and its line in the log.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "frontend/generation/generation.h"
#include "frontend/generation/queue_limit.h"
#include "http/server.h"
#include "server/abort_registry.h"
#include "server/monitor/metrics.h"

namespace moebius {

class RequestRecord final : public GenerationObserver {
 public:
  RequestRecord(const HttpHead& head, Metrics& metrics, QueueLimit& queue);
  ~RequestRecord() override;

  [[nodiscard]] const std::string& id() const { return id_; }

  // Call as soon as it is known to be a generation: an abort finds it from then on.
  void enlist(AbortRegistry& registry, Sender sender) { ticket_.emplace(registry, std::move(sender)); }
  // Call once, before the generation starts. Throws an ApiError if the queue is full.
  void enter_queue(const GenerationRequest& parsed, int running);
  void on_submit(Engine& engine, std::vector<RequestId> ids) override;
  void on_output(int choice, const Output& output) override;
  void on_finish(int choice, Finish finish) override;

  // It holds nothing of the prompt or the reply. Any thread may ask, at any time.
  [[nodiscard]] std::string log_line(const HttpOutcome& outcome) const;

 private:
  struct Choice {
    std::int64_t prompt_tokens = 0;
    double last_token_at = 0.0;
    std::atomic<int> tokens = 0;  // only on_output writes it
    std::atomic<bool> counted = true;
  };

  void leave_queue(Choice& choice);

  Metrics& metrics_;
  QueueLimit& queue_;
  const std::string id_;
  const std::string target_;
  const double arrived_at_;

  std::optional<AbortRegistry::Ticket> ticket_;
  std::vector<AbortRegistry::Name> names_;  // of the choices, until the ticket takes them
  std::vector<Choice> choices_;
  std::int64_t grammar_bytes_ = 0;     // of each choice
  std::int64_t kept_bytes_ = 0;        // likewise
  std::atomic<bool> entered_ = false;  // once it is set, `choices_` keeps its size
  std::atomic<double> first_token_seconds_ = 0.0;
  std::atomic<Finish> worst_finish_ = Finish::kStop;
};

}  // namespace moebius
