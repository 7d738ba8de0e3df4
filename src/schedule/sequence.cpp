#include "schedule/sequence.h"

#include <cmath>
#include <functional>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

bool needs_listings(const Request& request) {
  const ListWishes& wishes = request.lists;
  const Sampling& sampling = request.sampling;
  const bool is_edited = request.masked || TokenAdjustments::needed_by(request) ||
                         (sampling.temperature != 0.0F && sampling.temperature != 1.0F);
  return wishes.filtered || wishes.kept != KeptTokens::kNone || !wishes.named.empty() ||
         (sampling.processed_logprob && sampling.top_logprobs > 0 && is_edited);
}

}  // namespace

Sequence::Sequence(RequestId request_id, Request request, const Capacity& capacity, bool prefix_cache)
    : id(request_id),
      precedence(request.priority),
      priority(request.priority),
      prompt_tokens(static_cast<int>(request.prompt.size())),
      total_rows((request.max_tokens ? prompt_tokens + *request.max_tokens : capacity.max_request_tokens) - 1),
      scored(request.prompt_logprobs ? 0 : prompt_tokens - 1),
      collected(scored),
      masked(request.masked),
      processors(TokenAdjustments::needed_by(request) ? std::make_unique<TokenAdjustments>(request) : nullptr),
      sampling(request.sampling),
      tokens(std::move(request.prompt)),
      stop_tokens(std::move(request.stop_tokens)),
      wishes(needs_listings(request) ? std::make_unique<ListWishes>(std::move(request.lists)) : nullptr),
      prefix_cache(prefix_cache),
      wants_routed_experts(request.wants_routed_experts),
      cache_salt(request.cache_salt) {
  check(prompt_tokens > 0 && prompt_tokens - 1 <= total_rows && total_rows < capacity.max_request_tokens,
        "Fits alone: a request has a prompt, and is no longer than max_request_tokens");
  std::ranges::sort(stop_tokens);
  prompt_pages = reusable_pages();
  prompt_hash = cache_salt ^ std::hash<std::string_view>{}({reinterpret_cast<const char*>(tokens.data()),
                                                            sizeof(TokenId) * prompt_pages * kPageTokens});
  if (capacity.routed_experts_per_row > 0 && (wants_routed_experts || prefix_cache)) {
    routed_experts = std::make_unique<RoutedExpertsLog>(capacity.routed_experts_per_row);
  }
}

std::optional<LogitsProcessors> Sequence::next_processors() const {
  const int row = ready_rows() - 1;
  // The device can count one token that the host has not seen, and no more.
  if ((awaits_mask() && !may_be_late()) || (processors && processors->counts_reply() && row > std::ssize(tokens))) {
    return std::nullopt;
  }
  LogitsProcessors next = processors ? processors->for_token(row + 1 - prompt_tokens) : LogitsProcessors{};
  next.mask_words = mask ? static_cast<int>(mask->size()) : 0;
  if (awaits_mask()) {
    next.mask_words = late_mask_words;
  }
  return next;
}

std::optional<TokenMask> Sequence::take_mask() {
  if (!mask && free_tokens > 0) {
    --free_tokens;
  }
  return std::exchange(mask, std::nullopt);
}

std::optional<Output> Sequence::collect(const TokenLogprob& chosen, const TopTokens* top,
                                        std::shared_ptr<const TokenLists> lists) {
  ++collected;
  if (ended) {
    return std::nullopt;
  }
  if (std::isnan(chosen.logprob)) {
    ended = true;
    return complete({.id = id, .finish = Finish::kFailed});
  }
  OutputToken token{.token = chosen.token, .logprob = chosen.logprob, .lists = std::move(lists)};
  if (sampling.top_logprobs > 0) {
    check(top != nullptr, "In order: a result has the top logprobs that its plan asked for");
    token.top.assign(top->begin(), top->begin() + sampling.top_logprobs);
  }

  ended = collected == total_rows;
  if (collected < prompt_tokens) {
    prompt_scores.push_back(std::move(token));
    if (!ended) {
      return std::nullopt;
    }
    return complete({.id = id, .prompt = std::move(prompt_scores), .finish = Finish::kLength});
  }

  tokens.push_back(chosen.token);
  if (processors) {
    processors->add_to_reply(chosen.token);
  }
  Output output{.id = id, .prompt = std::exchange(prompt_scores, {}), .token = std::move(token)};
  if (std::ranges::binary_search(stop_tokens, chosen.token)) {
    ended = true;
    output.finish = Finish::kStop;
  } else if (ended) {
    output.finish = Finish::kLength;
  }
  return complete(std::move(output));
}

Output Sequence::complete(Output output) {
  if (!std::exchange(has_output, true)) {
    output.cached_tokens = found_tokens.value_or(0);
  }
  if (output.finish && wants_routed_experts && routed_experts && std::ssize(tokens) > prompt_tokens) {
    output.routed_experts = routed_experts->first_rows(static_cast<int>(tokens.size()) - 1);
  }
  return output;
}

}  // namespace moebius
