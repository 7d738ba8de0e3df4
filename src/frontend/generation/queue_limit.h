// Turns requests away while too many wait, so that overload costs a quick 429 and not memory.
#pragma once

#include <atomic>
#include <cstdint>

namespace moebius {

// It counts choices, from their admission until they end. Any thread may call it.
class QueueLimit {
 public:
  static constexpr std::int64_t kMaxPromptTokens = std::int64_t{1} << 27U;
  static constexpr std::int64_t kMaxGrammarMemoryBytes = std::int64_t{1} << 32U;
  static constexpr std::int64_t kMaxKeptBytes = std::int64_t{1} << 30U;

  explicit QueueLimit(int max_waiting) : max_waiting_(max_waiting) {}

  // Both throw an ApiError if the queue is full already. So it can overshoot by one request, and every request has a
  // chance, however many choices it has. `running` is the engine's count. Grammars and kept text keep out only a
  // request that has some.
  void check(int running) const { check(choices_ - running, prompt_tokens_, 0, 0); }
  void enter(int running, int choices, std::int64_t prompt_tokens, std::int64_t grammar_bytes,
             std::int64_t kept_bytes = 0);

  void leave(int choices, std::int64_t prompt_tokens, std::int64_t grammar_bytes, std::int64_t kept_bytes = 0) {
    choices_ -= choices;
    prompt_tokens_ -= prompt_tokens;
    grammar_bytes_ -= grammar_bytes;
    kept_bytes_ -= kept_bytes;
  }

 private:
  void check(int waiting, std::int64_t prompt_tokens, std::int64_t grammar_bytes, std::int64_t kept_bytes) const;

  int max_waiting_;
  std::atomic<int> choices_ = 0;
  std::atomic<std::int64_t> prompt_tokens_ = 0;
  std::atomic<std::int64_t> grammar_bytes_ = 0;
  std::atomic<std::int64_t> kept_bytes_ = 0;
};

}  // namespace moebius
