#include "frontend/generation/generation.h"

#include <spdlog/spdlog.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "engine/validate.h"
#include "frontend/generation/kept_limit.h"
#include "frontend/generation/mask_feed.h"
#include "frontend/json/api_error.h"
#include "text/arguments_guide.h"

namespace moebius {
namespace {

// Roughly what a token, or one of its alternatives, adds to a reply.
constexpr std::size_t kFormattedTokenBytes = 64;
constexpr std::size_t kFormattedExpertBytes = 6;
// A connection's thread formats no more than this at once.
constexpr std::size_t kQuickBytes = 16U << 10U;

std::size_t formatted_bytes(const Output& output) {
  const auto of = [](const OutputToken& token) {
    const std::size_t listed = token.lists ? token.lists->named.size() + token.lists->kept.size() : 0;
    return kFormattedTokenBytes * (1 + token.top.size() + listed);
  };
  return (output.token ? of(*output.token) : 0) +
         (output.prompt.empty() ? 0 : output.prompt.size() * of(output.prompt.front())) +
         (output.routed_experts.size() * kFormattedExpertBytes);
}

// The engine's thread only drops outputs into an inbox. Decoding and formatting happen elsewhere, one delivery at a
// time, and each delivery takes all that has gathered: the busier the server, the fewer its writes.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(Engine& engine, const ServedModel& model, Workers& workers, GenerationRequest request,
             std::shared_ptr<ReplySink> sink)
      : engine_(engine),
        model_(model),
        workers_(workers),
        sink_(std::move(sink)),
        observer_(std::move(request.observer)),
        stream_(request.stream),
        needs_every_token_(request.stream || request.text.may_end_reply()),
        constraint_(std::move(request.constraint)),
        rules_(std::move(request.rules)),
        calls_(request.text.calls),
        first_phase_(request.text.reasoning),
        requests_(std::move(request.requests)),
        open_choices_(requests_.size()) {
    const ReplyDecoder decoder(model, request.text, constraint_.has_value());
    for (const Request& each : requests_) {
      choices_.push_back({.decoder = decoder, .wants_routed_experts = each.wants_routed_experts});
      unformatted_bytes_ += sink_->repeats_prompt() ? each.prompt.size() * sizeof(TokenId) : 0;
    }
  }

  // A server that stops drops the deliveries that are still to come.
  ~Generation() { close_all(Finish::kCancelled); }

  void start() {
    sink_->on_abandon([weak = weak_from_this()] {
      // Without waiting for the engine, whose step may outlast a stopping server's patience.
      if (const auto self = weak.lock()) {
        self->interrupt({Finish::kCancelled});
      }
    });
    if (constraint_) {
      workers_.post(TaskKind::kCompile, constraint_->estimate.work_bytes,
                    [self = shared_from_this()] { self->compile_and_submit(); });
      return;
    }
    // Tagged arguments need no guide: the parser makes JSON of whatever they are.
    if (calls_ != nullptr && calls_->body != CallBody::kParameters && model_.grammars) {
      const ArgumentsGuide guide(*model_.grammars, *calls_, model_.syntax.reasoning, first_phase_);
      submit(&guide);
    } else {
      submit(nullptr);
    }
    finish_delivery();
  }

 private:
  struct Choice {
    ReplyDecoder decoder;
    std::optional<RequestId> id;
    bool wants_routed_experts = false;
    bool open = true;
    // That a stop string ended, while the routed experts in the engine's last output are awaited.
    std::optional<Piece> last_piece;
  };

  struct Arrival {
    int choice;
    Output output;
  };

  struct Interruption {
    Finish finish;
    std::optional<std::string> grammar_fault;
    std::shared_ptr<const std::string> unavailable_reason;
    std::optional<ApiError> error;
  };

  void compile_and_submit() {
    try {
      if (!interruption()) {
        const Guide guide(*model_.grammars, constraint_->constraint, model_.syntax.reasoning, first_phase_);
        submit(&guide);
      }
    } catch (const std::exception& error) {
      interrupt({Finish::kFailed, error.what()});
    }
    finish_delivery();
  }

  void submit(const ReplyGuide* guide) {
    std::optional<RuledGuide> ruled;
    if (rules_) {
      guide = &ruled.emplace(rules_, guide);
    }
    const auto on_fault = [weak = weak_from_this()](std::string cause) {
      if (const auto self = weak.lock()) {
        self->interrupt({Finish::kFailed, std::move(cause)});
      }
    };
    const int choices = static_cast<int>(choices_.size());
    const std::size_t admitted_bytes = constraint_ ? choices * constraint_->estimate.held_bytes : 0;
    const auto feed = guide == nullptr
                          ? nullptr
                          : std::make_shared<MaskFeed>(engine_, workers_, *guide, choices, admitted_bytes, on_fault);
    std::vector<RequestId> ids;
    for (int choice = 0; choice < choices; ++choice) {
      const auto on_output = [self = shared_from_this(), choice, feed](Output output) {
        if (feed) {
          feed->advance(choice, output);
        }
        self->receive(choice, std::move(output));
      };
      requests_[choice].masked = feed != nullptr;
      choices_[choice].id = ids.emplace_back(engine_.submit(std::move(requests_[choice]), on_output));
    }
    if (feed) {
      feed->start(ids);
    }
    requests_.clear();
    if (observer_) {
      observer_->on_submit(engine_, std::move(ids));
    }
    sink_->begin();
  }

  void interrupt(Interruption interruption) {
    std::unique_lock lock(mutex_);
    interruption_ = interruption_.value_or(std::move(interruption));
    due_ = true;
    deliver_if_due(lock);
  }

  std::optional<Interruption> interruption() {
    const std::scoped_lock lock(mutex_);
    return interruption_;
  }

  void receive(int choice, Output output) {
    if (observer_) {
      observer_->on_output(choice, output);
    }
    if (const std::optional<ApiError>& error = kept_limit_.count(output)) {
      interrupt({.finish = Finish::kFailed, .error = error});
      return;
    }
    std::unique_lock lock(mutex_);
    due_ = due_ || needs_every_token_ || output.finish.has_value();
    inbox_.push_back({choice, std::move(output)});
    deliver_if_due(lock);
  }

  void finish_delivery() {
    std::unique_lock lock(mutex_);
    delivering_ = false;
    deliver_if_due(lock);
  }

  void deliver_if_due(std::unique_lock<std::mutex>& lock) {
    if (due_ && !delivering_) {
      delivering_ = true;
      lock.unlock();
      sink_->run_quick([self = shared_from_this()] { self->take_inbox(); });
    }
  }

  void take_inbox() {
    {
      const std::scoped_lock lock(mutex_);
      taken_.swap(inbox_);
      due_ = false;
    }
    std::size_t bytes = 0;
    for (const Arrival& arrival : taken_) {
      bytes += formatted_bytes(arrival.output);
    }
    unformatted_bytes_ += bytes;
    run_by_size(stream_ ? std::exchange(unformatted_bytes_, 0) : bytes, &Generation::deliver);
  }

  // A whole reply, or a prompt's logprobs, can run to megabytes.
  void run_by_size(std::size_t bytes, void (Generation::*work)()) {
    if (bytes <= kQuickBytes) {
      (this->*work)();
    } else {
      workers_.post(TaskKind::kWrite, bytes, [self = shared_from_this(), work] { (*self.*work)(); });
    }
  }

  // After the reply's end `delivering_` stays set, so whatever else comes is left in the inbox.
  void deliver() {
    for (auto& [choice, output] : taken_) {
      if (!choices_[choice].open) {
        continue;  // the engine ran on past a stop string
      }
      if (output.finish == Finish::kFailed) {
        fail({.finish = Finish::kFailed, .unavailable_reason = output.unavailable_reason});
        return;
      }
      add(choice, std::move(output));
    }
    taken_.clear();
    if (const auto cause = interruption(); cause && open_choices_ > 0) {
      fail(*cause);
    } else if (open_choices_ > 0) {
      sink_->flush();
      finish_delivery();
    } else {
      run_by_size(unformatted_bytes_, &Generation::finish);
    }
  }

  void add(int choice, Output output) {
    const bool engine_is_done = output.finish.has_value();
    Choice& state = choices_[choice];
    if (state.last_piece) {
      if (engine_is_done) {
        state.last_piece->output.routed_experts = std::move(output.routed_experts);
        pass_on(choice, std::move(*state.last_piece));
      }
      return;
    }
    Piece piece = state.decoder.decode(std::move(output));
    if (piece.output.finish && !engine_is_done) {
      engine_.cancel(*state.id);
      if (state.wants_routed_experts) {
        state.last_piece = std::move(piece);
        return;
      }
    }
    pass_on(choice, std::move(piece));
  }

  void pass_on(int choice, Piece piece) {
    if (piece.output.finish) {
      close(choice, *piece.output.finish);
    }
    sink_->add(choice, std::move(piece));
  }

  void finish() { sink_->finish(); }

  [[nodiscard]] ApiError error_for(const Interruption& cause) const {
    if (cause.error) {
      return *cause.error;
    }
    if (cause.unavailable_reason) {
      return ApiError::unavailable(*cause.unavailable_reason);
    }
    if (cause.grammar_fault) {
      const std::string_view other_field = rules_ && !rules_->allowed.empty() ? rules_->field : "tools";
      return ApiError::in_field(constraint_ ? constraint_->field : other_field,
                                "cannot be enforced: " + *cause.grammar_fault);
    }
    // If a cancelled request's client is still there to read this, it is the server that is leaving.
    if (cause.finish == Finish::kCancelled) {
      return {HttpStatus::kUnavailable, "the server is shutting down"};
    }
    if (const std::optional<std::string> failure = engine_.status().failure) {
      return {HttpStatus::kInternalError, "the engine failed: " + *failure};
    }
    constexpr const char* kNotFinite =
        "the model's logits were not finite: its weights may be damaged, or may overflow on this input";
    spdlog::error("A request failed, since {}", kNotFinite);
    return {HttpStatus::kInternalError, kNotFinite};
  }

  void fail(const Interruption& cause) {
    for (const Choice& choice : choices_) {
      if (choice.open && choice.id) {
        engine_.cancel(*choice.id);
      }
    }
    close_all(cause.finish);
    sink_->fail(error_for(cause));
  }

  void close(int choice, Finish finish) {
    if (std::exchange(choices_[choice].open, false)) {
      --open_choices_;
      if (observer_) {
        observer_->on_finish(choice, finish);
      }
    }
  }

  void close_all(Finish finish) {
    for (int choice = 0; choice < std::ssize(choices_); ++choice) {
      close(choice, finish);
    }
  }

  Engine& engine_;
  const ServedModel& model_;
  Workers& workers_;
  const std::shared_ptr<ReplySink> sink_;
  const std::shared_ptr<GenerationObserver> observer_;
  const bool stream_;
  const bool needs_every_token_;
  const std::optional<RequestedConstraint> constraint_;
  const std::shared_ptr<const TokenRules> rules_;
  const ToolFormat* const calls_;
  const ReasoningPhase first_phase_;

  KeptLimit kept_limit_;  // the engine's thread alone has this

  std::mutex mutex_;
  std::vector<Arrival> inbox_;
  std::optional<Interruption> interruption_;
  bool due_ = false;
  bool delivering_ = true;  // at first, so that nothing is delivered until the requests are submitted

  // These belong to the delivery under way.
  std::vector<Request> requests_;
  std::vector<Choice> choices_;
  std::size_t open_choices_;
  std::size_t unformatted_bytes_ = 0;
  std::vector<Arrival> taken_;
};

}  // namespace

void start_generation(Engine& engine, const ServedModel& model, Workers& workers, GenerationRequest request,
                      std::shared_ptr<ReplySink> sink) {
  check(!request.requests.empty(), "a generation has a request");
  check(!request.constraint || model.grammars, "a constrained request's model has grammars");
  try {
    for (const Request& each : request.requests) {
      engine.validate(each);
    }
  } catch (const ContextOverflow& overflow) {
    throw ApiError::beyond_context(overflow, request.prompt_field);
  }
  std::make_shared<Generation>(engine, model, workers, std::move(request), std::move(sink))->start();
}

}  // namespace moebius
