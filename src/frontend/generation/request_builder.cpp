#include "frontend/generation/request_builder.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>

#include "base/random.h"
#include "frontend/generation/prompt_reader.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"

namespace moebius {

void refuse(const RequestFields& fields, std::span<const Unsupported> table, std::string_view where) {
  for (const auto& [name, neutral, also_neutral] : table) {
    const Json* value = fields.find(name);
    if (value != nullptr && text_of(*value) != neutral && text_of(*value) != also_neutral) {
      std::string complaint = std::string("is not supported").append(where).append(": leave it out");
      fields.reject(name, complaint.append(neutral.empty() ? "" : " or send ").append(neutral));
    }
  }
}

std::uint64_t fresh_bits() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device entropy;
    std::seed_seq seeds{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seeds);
  }();
  return generator();
}

// Once a grammar is complete, it allows nothing but an end token.
void RequestBuilder::constrain(AnswerForm form, const RequestFields& sampling) {
  if (!form.constraint) {
    return;
  }
  tokenizer_for(form.field, model_);
  if (!model_.grammars) {
    throw ApiError::in_field(form.field, "cannot be enforced: the model has no end token");
  }
  if (const bool has_least = sampling.integer(names_.min_tokens, 0) > 0; has_least || sampling.flag("ignore_eos")) {
    sampling.reject(has_least ? names_.min_tokens : "ignore_eos",
                    "cannot be combined with `" + form.field + "`, which decides where the reply ends");
  }
  parsed.text.exact_answer = form.constraint->trigger == nullptr;
  form.constraint->grammar.subschemas = form.estimate.subschemas;
  parsed.constraint = {
      .constraint = std::move(*form.constraint), .field = std::move(form.field), .estimate = form.estimate};
}

void RequestBuilder::add_choices(const Request& request, const std::vector<TokenId>& prompt, std::string_view field,
                                 int samples, std::optional<std::uint64_t> seed) {
  parsed.prompt_field = field;
  const std::size_t entries = 1 + request.sampling.top_logprobs;
  const int room = std::max(max_model_len_ - static_cast<int>(prompt.size()), 0);
  // A choice that does not fit the context is about to be refused for that.
  const std::size_t reply_tokens = request.max_tokens > room ? 0 : request.max_tokens.value_or(room);
  const std::size_t routed_experts_per_row =
      request.wants_routed_experts ? model_.spec.layers * model_.spec.experts_per_token : 0;
  prompt_tokens_ += prompt.size() * samples;
  prompt_logprobs_ += request.prompt_logprobs ? prompt.size() * samples * entries : 0;
  held_tokens_ += parsed.stream && !holds_streams ? 0 : reply_tokens * samples * entries;
  routes_ += (prompt.size() + reply_tokens) * samples * routed_experts_per_row;

  if (prompt_tokens_ > kMaxPromptTokensInAll) {
    throw ApiError::in_field(field,
                             "has more than " + std::to_string(kMaxPromptTokensInAll) + " tokens, counted `n` times");
  }
  if (prompt_logprobs_ > kMaxPromptLogprobs) {
    throw ApiError::in_field(names_.logprobs, "would have more than " + std::to_string(kMaxPromptLogprobs) +
                                                  " entries for the prompts: ask for fewer, or split the batch");
  }
  const std::size_t choices = parsed.requests.size() + samples;
  if (parsed.constraint && choices * parsed.constraint->estimate.held_bytes > kMaxGrammarBytesInAll) {
    throw ApiError::in_field(parsed.constraint->field, "would take more than " + std::to_string(kMaxGrammarBytesInAll) +
                                                           " bytes for so many choices: lower `n`, or split the batch");
  }
  if (held_tokens_ > kMaxHeldTokens) {
    throw ApiError::in_field(names_.max_tokens, "allows the choices more than " + std::to_string(kMaxHeldTokens) +
                                                    " tokens and top logprobs in all: lower it, or " +
                                                    (holds_streams ? "split the batch" : "stream the reply"));
  }
  if (routes_ > kMaxRoutes) {
    throw ApiError::in_field("return_routed_experts", "could give more than " + std::to_string(kMaxRoutes) +
                                                          " expert ids: lower `n`, or split the batch");
  }

  const std::uint64_t first_seed = seed.value_or(fresh_bits());
  for (int sample = 0; sample < samples; ++sample) {
    Request& added = parsed.requests.emplace_back(request);
    added.prompt = prompt;
    added.sampling.seed = sample == 0 ? first_seed : mix_seed(first_seed, sample);
  }
}

std::vector<const Json*> read_prompts(const RequestFields& fields, std::string_view name, int samples) {
  const Json& given = fields.require(name);
  if (kind_of(given) != JsonKind::kList || size_of(given) == 0 || kind_of(item_of(given, 0)) == JsonKind::kNumber) {
    return {&given};
  }
  if (size_of(given) * samples > kMaxChoices) {
    fields.reject(name, "is too large a batch: prompts times `n` may be at most " + std::to_string(kMaxChoices));
  }
  std::vector<const Json*> batch(size_of(given));
  for (std::size_t i = 0; i < batch.size(); ++i) {
    batch[i] = &item_of(given, i);
  }
  return batch;
}

}  // namespace moebius
