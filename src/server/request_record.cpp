#include "server/request_record.h"

#include <spdlog/fmt/fmt.h>

#include <utility>

#include "base/clock.h"

namespace moebius {
namespace {

constexpr std::size_t kMaxLoggedBytes = 200;

}  // namespace

RequestRecord::RequestRecord(const HttpHead& head, Metrics& metrics, QueueLimit& queue)
    : metrics_(metrics),
      queue_(queue),
      id_(head.request_id),
      target_((head.method + " " + head.path).substr(0, kMaxLoggedBytes)),
      arrived_at_(now_seconds()) {}

// For a generation that never started.
RequestRecord::~RequestRecord() {
  for (Choice& choice : choices_) {
    leave_queue(choice);
  }
}

void RequestRecord::enter_queue(const GenerationRequest& parsed, int running) {
  const std::vector<Request>& requests = parsed.requests;
  grammar_bytes_ = parsed.constraint ? static_cast<std::int64_t>(parsed.constraint->estimate.held_bytes) : 0;
  kept_bytes_ = static_cast<std::int64_t>(parsed.kept_bytes / requests.size());
  std::vector<Choice> choices(requests.size());
  std::int64_t prompt_tokens = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    prompt_tokens += choices[i].prompt_tokens = std::ssize(requests[i].prompt);
    const ChoiceName name = parsed.names.empty() ? ChoiceName() : parsed.names[i];
    names_.push_back({name.given.empty() ? id_ : name.given, name.suffix});
  }
  queue_.enter(running, static_cast<int>(requests.size()), prompt_tokens, grammar_bytes_ * std::ssize(requests),
               kept_bytes_ * std::ssize(requests));
  choices_ = std::move(choices);
  entered_ = true;
}

void RequestRecord::on_submit(Engine& engine, std::vector<RequestId> ids) {
  ticket_.value().submitted(engine, std::move(names_), std::move(ids));
}

void RequestRecord::on_output(int choice, const Output& output) {
  Choice& state = choices_[choice];
  if (output.queue_seconds) {
    metrics_.observe_queue_time(*output.queue_seconds);
  }
  if (output.token) {
    const double now = now_seconds();
    const int earlier_tokens = state.tokens.load(std::memory_order_relaxed);
    if (earlier_tokens > 0) {
      metrics_.observe_token_gap(now - state.last_token_at);
    } else {
      metrics_.observe_first_token(now - arrived_at_);
      double none = 0.0;
      first_token_seconds_.compare_exchange_strong(none, now - arrived_at_);
    }
    state.last_token_at = now;
    state.tokens.store(earlier_tokens + 1, std::memory_order_relaxed);
  }
  if (output.finish) {  // it no longer runs, and would be taken for one that waits
    leave_queue(state);
  }
}

void RequestRecord::on_finish(int choice, Finish finish) {
  Choice& state = choices_[choice];
  leave_queue(state);
  metrics_.observe_finish(finish, now_seconds() - arrived_at_, state.prompt_tokens, state.tokens);
  worst_finish_ = std::max(worst_finish_.load(), finish);
}

std::string RequestRecord::log_line(const HttpOutcome& outcome) const {
  std::string line = fmt::format("request {} {:?}: {} in {:.3f} s", id_, target_,
                                 outcome.complete ? std::to_string(static_cast<int>(*outcome.status)) : "disconnected",
                                 now_seconds() - arrived_at_);
  if (!entered_ || outcome.status == HttpStatus::kBadRequest) {
    return line;
  }
  std::int64_t prompt_tokens = 0;
  std::int64_t tokens = 0;
  for (const Choice& choice : choices_) {
    prompt_tokens += choice.prompt_tokens;
    tokens += choice.tokens;
  }
  line += fmt::format(", {} prompt and {} generated tokens", prompt_tokens, tokens);
  if (choices_.size() > 1) {
    line += fmt::format(" in {} choices", choices_.size());
  }
  if (tokens > 0) {
    line += fmt::format(", the first after {:.3f} s", first_token_seconds_.load());
  }
  return line.append(", finish ").append(reason_for(outcome.complete ? worst_finish_.load() : Finish::kCancelled));
}

void RequestRecord::leave_queue(Choice& choice) {
  if (choice.counted.exchange(false)) {
    queue_.leave(1, choice.prompt_tokens, grammar_bytes_, kept_bytes_);
  }
}

}  // namespace moebius
