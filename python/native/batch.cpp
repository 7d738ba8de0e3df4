#include "batch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "base/error.h"
#include "cli/generate/local_client.h"
#include "frontend/openai/request.h"
#include "launch/progress_display.h"

namespace moebius::python {

void TokenLogprobs::add(const OutputToken& token) {
  ids.push_back(token.token);
  logprobs.push_back(token.logprob);
  if (!token.top.empty()) {
    top.emplace_back();
    for (const TokenLogprob& other : token.top) {
      top.back().emplace_back(other.token, other.logprob);
    }
  }
}

struct Batch::Tally {
  void end_reply(std::optional<std::string> error) {
    const std::scoped_lock lock(mutex);
    ++ended_replies;
    if (!first_error) {
      first_error = std::move(error);
    }
    changed.notify_one();
  }

  std::atomic<std::size_t> ended_samples = 0;
  std::vector<std::function<void()>> cancellers;  // the caller's thread alone has these

  std::mutex mutex;
  std::condition_variable changed;
  std::size_t ended_replies = 0;
  std::optional<std::string> first_error;
};

// It takes a stream, since a reply that is held until it is whole costs many times more for each token.
class Batch::Collector final : public ReplyFormat {
 public:
  Collector(std::shared_ptr<Reply> reply, std::shared_ptr<Tally> tally)
      : reply_(std::move(reply)), tally_(std::move(tally)) {}

  void identify(std::string_view /*request_id*/) override {}
  [[nodiscard]] bool repeats_prompt() const override { return false; }
  [[nodiscard]] std::string whole(std::span<const std::vector<Piece>> /*choices*/) override { return {}; }
  void append_last_events(std::string& /*events*/) override {}

  void append_events(int choice, const Piece& piece, std::string& /*events*/) override {
    const Output& output = piece.output;
    Sample& sample = reply_->samples[choice];
    for (const OutputToken& token : output.prompt) {
      reply_->scored_prompt.add(token);
    }
    if (output.token) {
      sample.tokens.add(*output.token);
    }
    sample.text += piece.text;
    sample.cached_tokens += output.cached_tokens;
    if (output.finish) {
      sample.finish = *output.finish;
      sample.weight_version = *output.weight_version;
      sample.routed_experts = output.routed_experts;
      ++tally_->ended_samples;
    }
  }

 private:
  const std::shared_ptr<Reply> reply_;
  const std::shared_ptr<Tally> tally_;
};

// Stands in for a connection. The collector words nothing, so any JSON that comes is an error.
class Batch::Listener final : public Responder {
 public:
  Listener(Workers& workers, std::shared_ptr<Tally> tally) : workers_(workers), tally_(std::move(tally)) {}
  ~Listener() override {
    if (!ended_) {
      tally_->end_reply("the LLM was closed");
    }
  }

  void respond(HttpStatus /*status*/, std::string json) override { send_events(std::move(json), true); }
  void begin_events() override {}
  void send_events(std::string events, bool /*last*/) override {
    ended_ = true;
    const std::size_t first = events.find('{');
    tally_->end_reply(first == std::string::npos
                          ? std::nullopt
                          : std::optional(error_message_in(events.substr(first, events.rfind('}') + 1 - first))));
  }
  void on_abandon(std::function<void()> callback) override { tally_->cancellers.push_back(std::move(callback)); }
  void run_quick(std::function<void()> work) override {
    workers_.post(TaskKind::kWrite, WorkSize::kSmall, std::move(work));
  }

 private:
  Workers& workers_;
  const std::shared_ptr<Tally> tally_;
  bool ended_ = false;
};

Batch::Batch(const Session& session) : session_(session), tally_(std::make_shared<Tally>()) {}

void Batch::add(bool is_chat, const std::string& body, const Extras& extras) {
  session_.use([&](const Loaded& loaded) {
    const auto read = is_chat ? read_chat_request : read_completion_request;
    GenerationRequest parsed = read(body, loaded.model, loaded.engine->capacity().max_request_tokens);
    parsed.text.calls = nullptr;  // the text is all that the model wrote
    parsed.text.reasoning = ReasoningPhase::kAnswer;

    Request& first = parsed.requests.front();
    first.prompt_logprobs = extras.prompt_logprobs >= 0;
    first.sampling.top_logprobs = std::max(first.sampling.top_logprobs, extras.prompt_logprobs);
    for (Request& request : parsed.requests) {
      request.sampling.processed_logprob = extras.processed_logprobs;
      request.wants_routed_experts = extras.routed_experts;
      if (extras.until_full) {
        request.max_tokens.reset();
      }
      loaded.engine->validate(request);
    }

    replies_.push_back(
        std::make_shared<Reply>(first.prompt, TokenLogprobs(), std::vector<Sample>(parsed.requests.size())));
    parsed.format = std::make_unique<Collector>(replies_.back(), tally_);
    samples_ += parsed.requests.size();
    orders_.push_back(std::move(parsed));
  });
}

void Batch::start(bool show_progress) {
  if (show_progress && samples_ > 0) {
    progress_ = make_progress_display("samples");
  }
  session_.use([&](Loaded& loaded) {
    loaded.engine->submit_together([&] {
      for (GenerationRequest& parsed : std::exchange(orders_, {})) {
        start_generation(*loaded.engine, loaded.model, loaded.workers, std::move(parsed),
                         std::make_shared<Listener>(loaded.workers, tally_));
      }
    });
  });
}

bool Batch::wait(double seconds) {
  std::unique_lock lock(tally_->mutex);
  const bool ended = tally_->changed.wait_for(lock, std::chrono::duration<double>(seconds), [this] {
    return tally_->first_error || tally_->ended_replies == replies_.size();
  });
  if (tally_->first_error) {
    throw std::runtime_error(*tally_->first_error);
  }
  lock.unlock();
  if (progress_) {
    progress_("Generating", ended ? samples_ : std::min(tally_->ended_samples.load(), samples_ - 1), samples_);
  }
  return ended;
}

void Batch::cancel() {
  session_.use_if_open([this](Loaded& /*loaded*/) {
    for (const auto& cancel_reply : tally_->cancellers) {
      cancel_reply();
    }
  });
  std::unique_lock lock(tally_->mutex);
  tally_->changed.wait(lock, [this] { return tally_->ended_replies >= tally_->cancellers.size(); });
}

}  // namespace moebius::python
