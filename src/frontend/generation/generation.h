// One request's life, in any dialect: from the engine's outputs to the client, and from a disconnect to the engine.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "frontend/generation/reply_decoder.h"
#include "frontend/generation/reply_format.h"
#include "frontend/generation/reply_sink.h"
#include "frontend/generation/token_rules.h"
#include "frontend/generation/workers.h"
#include "frontend/grammar/grammar_cost.h"
#include "frontend/model/served_model.h"
#include "text/guide.h"

namespace moebius {

// The calls must be quick and must not throw. They come from different threads, and may overlap.
class GenerationObserver {
 public:
  virtual ~GenerationObserver() = default;

  // Once, with each choice's id, when the engine has them all. Outputs may come before it.
  virtual void on_submit(Engine& engine, std::vector<RequestId> ids) = 0;
  // On the engine's thread, for every output. A few may follow on_finish: the engine learns late of a stop string.
  virtual void on_output(int choice, const Output& output) = 0;
  // Once for each choice, before the client is told, with the finish that it sees: kStop for a stop string, kCancelled
  // for an abort or a disconnect, and kFailed for an error.
  virtual void on_finish(int choice, Finish finish) = 0;
};

struct RequestedConstraint {
  Constraint constraint;
  std::string field;  // that asked for it, to name if it fails
  GrammarEstimate estimate;
};

// What a reply calls a choice, and what an abort finds it by.
struct ChoiceName {
  std::string given;   // by the client; if it is empty, the request's id stands in
  std::string suffix;  // that tells it from others which were given the same

  [[nodiscard]] std::string within(const std::string& request_id) const {
    return (given.empty() ? request_id : given) + suffix;
  }
};

struct GenerationRequest {
  std::vector<Request> requests;  // one for each choice: all the samples of the first prompt, then the next prompt's
  std::string prompt_field;       // to name if a prompt does not fit
  std::string request_id;         // part of the reply's id; a random one stands in if it is empty
  std::vector<ChoiceName> names;  // one for each choice, or none
  std::shared_ptr<GenerationObserver> observer;  // may be null
  TextOptions text;
  // Without one, the arguments of any calls that `text` looks for are still held to JSON.
  std::optional<RequestedConstraint> constraint;
  std::shared_ptr<const TokenRules> rules;  // may be null
  bool stream = false;                      // whether the sink gets each token as it comes
  std::unique_ptr<ReplyFormat> format;      // the dialect's, for make_formatted_reply
  std::size_t kept_bytes = 0;               // of the request's text, by the format, if that can be more than a little
};

// Returns at once, and answers through `sink` in time. If it throws, nothing was started, sent or observed.
void start_generation(Engine& engine, const ServedModel& model, Workers& workers, GenerationRequest request,
                      std::shared_ptr<ReplySink> sink);

}  // namespace moebius
