#include "frontend/generation/queue_limit.h"

#include <string>

#include "frontend/json/api_error.h"

namespace moebius {

void QueueLimit::enter(int running, int choices, std::int64_t prompt_tokens, std::int64_t grammar_bytes,
                       std::int64_t kept_bytes) {
  const std::int64_t earlier_grammar_bytes = grammar_bytes_.fetch_add(grammar_bytes);
  const std::int64_t earlier_kept_bytes = kept_bytes_.fetch_add(kept_bytes);
  try {
    check(choices_.fetch_add(choices) - running, prompt_tokens_.fetch_add(prompt_tokens),
          grammar_bytes > 0 ? earlier_grammar_bytes : 0, kept_bytes > 0 ? earlier_kept_bytes : 0);
  } catch (const ApiError&) {
    leave(choices, prompt_tokens, grammar_bytes, kept_bytes);
    throw;
  }
}

void QueueLimit::check(int waiting, std::int64_t prompt_tokens, std::int64_t grammar_bytes,
                       std::int64_t kept_bytes) const {
  const auto full = [](const std::string& cause) {
    return ApiError(HttpStatus::kTooManyRequests, "the queue is full: " + cause + "; try again later", {},
                    "queue_full");
  };
  if (waiting >= max_waiting_) {
    throw full("it has room for " + std::to_string(max_waiting_) + " requests (--max-queued-requests)");
  }
  if (prompt_tokens >= kMaxPromptTokens) {
    throw full("the open requests' prompts come to " + std::to_string(prompt_tokens) + " tokens");
  }
  if (grammar_bytes >= kMaxGrammarMemoryBytes) {
    throw full("the open requests' schemas and grammars take about " + std::to_string(grammar_bytes) + " bytes");
  }
  if (kept_bytes >= kMaxKeptBytes) {
    throw full("the open responses keep " + std::to_string(kept_bytes) + " bytes of their requests");
  }
}

}  // namespace moebius
