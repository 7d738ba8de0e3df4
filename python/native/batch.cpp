#include "batch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "base/error.h"
#include "frontend/generation/request_builder.h"
#include "launch/progress_display.h"
#include "text/stream_decoder.h"

namespace moebius::python {
namespace {

Prompt typed_prompt(const PlainPrompt& prompt, const RequestFields& fields) {
  if (const auto* text = std::get_if<std::string>(&prompt)) {
    return TextPrompt{*text};
  }
  if (const auto* ids = std::get_if<std::vector<TokenId>>(&prompt)) {
    return *ids;
  }
  return ChatPrompt{fields};
}

GenerationRequest build_request(const PromptRequest& given, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(given.json, "the request");
  const RequestFields fields(*json);
  RequestBuilder builder(model, max_model_len, {.delivery = Delivery::kInProcess});
  builder.constrain(read_answer_form(fields, model));
  SamplingParams params = given.params;
  params.logprobs_mode = given.logprobs_mode.value_or(model.logprobs_mode);
  if (given.return_sampling_mask.value_or(model.returns_sampling_mask)) {
    params.kept_tokens = KeptTokens::kIds;
  }
  builder.add(builder.tokenize(typed_prompt(given.prompt, fields)), params);

  GenerationRequest request = std::move(builder).build();
  request.text.raw = true;
  // The samples share their prompt, so one scores it for all.
  Request& first = request.requests.front();
  first.prompt_logprobs = given.prompt_logprobs.has_value();
  first.sampling.top_logprobs = std::max(first.sampling.top_logprobs, given.prompt_logprobs.value_or(0));
  return request;
}

void add_list(TokenLogprobs::Lists& lists, std::span<const TokenLogprob> list) {
  if (!list.empty()) {
    lists.emplace_back();
    for (const TokenLogprob& other : list) {
      lists.back().emplace_back(other.token, other.logprob);
    }
  }
}

}  // namespace

void TokenLogprobs::add(const OutputToken& token) {
  ids.push_back(token.token);
  logprobs.push_back(token.logprob);
  add_list(top, token.top);
  if (token.lists) {
    add_list(named, token.lists->named);
    if (!token.lists->kept.empty()) {
      kept.push_back(token.lists->kept);
    }
  }
}

struct Batch::Counters {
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

class Batch::Collector final : public ReplySink {
 public:
  Collector(Workers& workers, std::shared_ptr<Reply> reply, std::shared_ptr<Counters> counters)
      : workers_(workers), reply_(std::move(reply)), counters_(std::move(counters)) {}
  ~Collector() override {
    if (!ended_) {
      counters_->end_reply("the LLM was closed");
    }
  }

  void add(int choice, Piece piece) override {
    Output& output = piece.output;
    Sample& sample = reply_->samples[choice];
    for (const OutputToken& token : output.prompt) {
      reply_->prompt_logprobs.add(token);
    }
    if (output.token) {
      sample.tokens.add(*output.token);
    }
    sample.text += piece.text;
    sample.cached_tokens += output.cached_tokens;
    if (output.finish) {
      sample.finish = *output.finish;
      sample.weight_version = *output.weight_version;
      sample.routed_experts = std::move(output.routed_experts);
      ++counters_->ended_samples;
    }
  }

  void finish() override { end(std::nullopt); }
  void fail(const ApiError& error) override { end(to_valid_utf8(error.what())); }

  void on_abandon(std::function<void()> cancel) override { counters_->cancellers.push_back(std::move(cancel)); }
  void run_quick(std::function<void()> work) override {
    workers_.post(TaskKind::kWrite, WorkSize::kSmall, std::move(work));
  }

 private:
  void end(std::optional<std::string> error) {
    ended_ = true;
    counters_->end_reply(std::move(error));
  }

  Workers& workers_;
  const std::shared_ptr<Reply> reply_;
  const std::shared_ptr<Counters> counters_;
  bool ended_ = false;
};

Batch::Batch(const Session& session) : session_(session), counters_(std::make_shared<Counters>()) {}

void Batch::add(const PromptRequest& given) {
  session_.use([&](const Loaded& loaded) {
    GenerationRequest request = build_request(given, loaded.model, loaded.engine->capacity().max_request_tokens);
    for (const Request& choice : request.requests) {
      loaded.engine->validate(choice);
    }
    const std::size_t samples = request.requests.size();
    replies_.push_back(
        std::make_shared<Reply>(request.requests.front().prompt, TokenLogprobs(), std::vector<Sample>(samples)));
    samples_ += samples;
    requests_.push_back(std::move(request));
  });
}

void Batch::start(bool show_progress) {
  if (show_progress && samples_ > 0) {
    progress_ = make_progress_display("samples");
  }
  session_.use([&](Loaded& loaded) {
    loaded.engine->submit_together([&] {
      for (std::size_t index = 0; GenerationRequest& request : std::exchange(requests_, {})) {
        start_generation(*loaded.engine, loaded.model, loaded.workers, std::move(request),
                         std::make_shared<Collector>(loaded.workers, replies_[index++], counters_));
      }
    });
  });
}

bool Batch::wait(double seconds) {
  std::unique_lock lock(counters_->mutex);
  const bool ended = counters_->changed.wait_for(lock, std::chrono::duration<double>(seconds), [this] {
    return counters_->first_error || counters_->ended_replies == replies_.size();
  });
  if (counters_->first_error) {
    throw std::runtime_error(*counters_->first_error);
  }
  lock.unlock();
  if (progress_) {
    progress_("Generating", ended ? samples_ : std::min(counters_->ended_samples.load(), samples_ - 1), samples_);
  }
  return ended;
}

void Batch::cancel() {
  session_.use_if_open([this](Loaded& /*loaded*/) {
    for (const auto& cancel_reply : counters_->cancellers) {
      cancel_reply();
    }
  });
  std::unique_lock lock(counters_->mutex);
  counters_->changed.wait(lock, [this] { return counters_->ended_replies >= counters_->cancellers.size(); });
}

}  // namespace moebius::python
