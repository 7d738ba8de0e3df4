#include "frontend/generation/kept_limit.h"

#include <atomic>
#include <format>

#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

std::atomic<std::int64_t> kept_by_all_requests = 0;

}  // namespace

KeptLimit::~KeptLimit() {
  if (kept_ > 0) {
    kept_by_all_requests -= kept_;
  }
}

const std::optional<ApiError>& KeptLimit::count(const Output& output) {
  if (error_ || !output.token || !output.token->lists) {
    return error_;
  }
  const TokenLists& lists = *output.token->lists;
  ++samples_;
  kept_ += std::ssize(lists.kept);
  const std::int64_t kept_by_all = kept_by_all_requests += std::ssize(lists.kept);
  if (lists.too_many_to_score) {
    error_.emplace(HttpStatus::kBadRequest,
                   std::format("a sample kept {} tokens, and at most {} can have logprobs: set `top_k` to limit them",
                               lists.kept.size(), kMaxScoredTokens));
  } else if (kept_ > kMaxKeptTokens) {
    error_.emplace(
        HttpStatus::kBadRequest,
        std::format("the samples kept more than {} tokens in all: set `top_k` to limit them", kMaxKeptTokens));
  } else if (kept_by_all > kMaxKeptTokensOfServer && kept_ > samples_ * kUsualKeptTokens) {
    error_.emplace(HttpStatus::kUnavailable,
                   "the samples kept more tokens than other requests have left room for: set `top_k` to limit them, or "
                   "try again later");
  }
  return error_;
}

}  // namespace moebius
