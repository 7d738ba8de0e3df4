#include "engine/validate.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <format>
#include <iterator>
#include <string_view>

#include "base/error.h"
#include "schedule/token_adjustments.h"

namespace moebius {
namespace {

void require_within(std::string_view name, float value, float lowest, float highest) {
  if (std::isnan(value) || value < lowest || value > highest) {
    throw Error(std::format("{} must be from {} to {}, not {}", name, lowest, highest, value));
  }
}

void validate_length(const Request& request, int max_request_tokens) {
  if (request.prompt.empty()) {
    throw Error("the prompt is empty; it needs at least one token");
  }
  const std::int64_t prompt_tokens = std::ssize(request.prompt);
  const int reply_tokens = request.max_tokens.value_or(std::max(request.min_tokens, 1));
  if (reply_tokens < 0) {
    throw Error(std::format("max_tokens must be at least 0, not {}", reply_tokens));
  }
  if (prompt_tokens + reply_tokens > max_request_tokens) {
    throw ContextOverflow(max_request_tokens,
                          std::format("you requested {} tokens ({} in the prompt, {} in the completion)",
                                      prompt_tokens + reply_tokens, prompt_tokens, reply_tokens));
  }
}

void validate_ids(const Request& request, const ModelSpec& model) {
  const auto unknown = [&](TokenId token) { return token < 0 || token >= model.vocabulary; };
  if (const auto token = std::ranges::find_if(request.prompt, unknown); token != request.prompt.end()) {
    throw Error(std::format("token id {} at position {} of the prompt is outside the vocabulary (0 to {})", *token,
                            token - request.prompt.begin(), model.vocabulary - 1));
  }
  for (const TokenId token : request.stop_tokens) {
    // A config whose vocabulary was cut down still names its old end tokens. They are harmless: never sampled.
    if (unknown(token) && std::ranges::find(model.end_tokens, token) == model.end_tokens.end()) {
      throw Error(std::format("stop token id {} is outside the vocabulary (0 to {})", token, model.vocabulary - 1));
    }
  }
}

void validate_processors(const Request& request, int vocabulary, int max_request_tokens) {
  const int most_tokens = request.max_tokens.value_or(max_request_tokens - static_cast<int>(request.prompt.size()));
  if (request.min_tokens < 0 || request.min_tokens > most_tokens) {
    throw Error(std::format("min_tokens must be from 0 to the {} that the reply may have, not {}", most_tokens,
                            request.min_tokens));
  }
  require_within("presence_penalty", request.penalties.presence, -2.0F, 2.0F);
  require_within("frequency_penalty", request.penalties.frequency, -2.0F, 2.0F);
  require_within("repetition_penalty", request.penalties.repetition, 1e-3F, 1e3F);
  for (const auto& [token, bias] : request.logit_bias) {
    if (token < 0 || token >= vocabulary) {
      throw Error(std::format("logit_bias names token id {}, outside the vocabulary (0 to {})", token, vocabulary - 1));
    }
    require_within("a logit_bias", bias, -100.0F, 100.0F);
  }
}

void validate_sampling(const Sampling& sampling, int vocabulary) {
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0.0F) {
    throw Error(std::format("temperature must be a finite number, at least 0, not {}", sampling.temperature));
  }
  if (std::isnan(sampling.top_p) || sampling.top_p <= 0.0F || sampling.top_p > 1.0F) {
    throw Error(std::format("top_p must be above 0 and at most 1, not {}", sampling.top_p));
  }
  require_within("min_p", sampling.min_p, 0.0F, 1.0F);
  if (sampling.top_k < 0) {
    throw Error(std::format("top_k must be at least 1, or 0 for no limit, not {}", sampling.top_k));
  }
  const int most = std::min(kMaxTopLogprobs, vocabulary);
  if (sampling.top_logprobs < 0 || sampling.top_logprobs > most) {
    throw Error(std::format("the number of top logprobs must be from 0 to {}, not {}", most, sampling.top_logprobs));
  }
}

void validate_lists(const Request& request, int vocabulary) {
  const ListWishes& lists = request.lists;
  if (lists.named.size() > kMaxNamedTokens) {
    throw Error(std::format("logprobs can be given for at most {} named tokens", kMaxNamedTokens));
  }
  if (std::ranges::any_of(lists.named, [&](TokenId token) { return token < 0 || token >= vocabulary; })) {
    throw Error(std::format("a token whose logprob is wanted is outside the vocabulary (0 to {})", vocabulary - 1));
  }
  // Sampling leaves a row as its logits processors made it.
  const bool has_processors = request.masked || TokenAdjustments::needed_by(request);
  if (!request.sampling.processed_logprob && (lists.filtered || (!lists.named.empty() && has_processors))) {
    throw Error("logprobs must be processed if they are filtered, or are of named tokens under logits processors");
  }
}

}  // namespace

void validate_request(const Request& request, const ModelSpec& model, const Capacity& capacity) {
  validate_length(request, capacity.max_request_tokens);
  validate_ids(request, model);
  validate_processors(request, model.vocabulary, capacity.max_request_tokens);
  validate_sampling(request.sampling, model.vocabulary);
  validate_lists(request, model.vocabulary);
  if (request.wants_routed_experts && capacity.routed_experts_per_row == 0) {
    throw Error("return_routed_experts needs an engine that was started with --enable-return-routed-experts");
  }
}

}  // namespace moebius
