// The requests of one call. They are checked and run as the server's are, but their replies are kept as data.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "frontend/generation/generation.h"
#include "request.h"
#include "session.h"

namespace moebius::python {

struct TokenLogprobs {
  using Lists = std::vector<std::vector<std::pair<TokenId, float>>>;

  void add(const OutputToken& token);

  std::vector<TokenId> ids;
  std::vector<float> logprobs;
  // These are empty unless they were asked for.
  Lists top;
  Lists named;
  std::vector<std::vector<TokenId>> kept;
};

struct Sample {
  TokenLogprobs tokens;
  std::string text;
  Finish finish = Finish::kCancelled;
  std::string weight_version;
  std::vector<ExpertId> routed_experts;
  int cached_tokens = 0;
};

struct Reply {
  std::vector<TokenId> prompt;
  TokenLogprobs prompt_logprobs;
  std::vector<Sample> samples;
};

// For one thread at a time.
class Batch {
 public:
  // `session` must outlive the batch.
  explicit Batch(const Session& session);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  // Throws an Error if it is invalid. Nothing runs yet.
  void add(const PromptRequest& given);
  void start(bool show_progress);
  // Whether all replies are whole within that time. Throws if one of them has failed.
  bool wait(double seconds);
  // Returns once the engine has been told.
  void cancel();

  // Once wait() has returned true.
  [[nodiscard]] Reply take(std::size_t index) { return std::move(*replies_.at(index)); }

 private:
  struct Counters;
  class Collector;

  const Session& session_;
  std::vector<GenerationRequest> requests_;
  std::vector<std::shared_ptr<Reply>> replies_;
  std::shared_ptr<Counters> counters_;
  std::size_t samples_ = 0;
  Progress progress_;
};

}  // namespace moebius::python
