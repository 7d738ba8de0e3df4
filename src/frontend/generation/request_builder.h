// Turns typed prompts and SamplingParams into a GenerationRequest. Every dialect goes through it, and so does Python:
// it tokenizes, applies the defaults, and enforces the limits on a request's size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "frontend/generation/generation.h"
#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/sampling_params.h"
#include "frontend/grammar/answer_form.h"
#include "frontend/json/request_fields.h"

namespace moebius {

inline constexpr int kDefaultCompletionTokens = 16;

struct TextPrompt {
  std::string_view text;
  bool add_special_tokens = true;
};

// A template takes JSON, so a chat is an object in OpenAI's form: "messages", "tools", "chat_template_kwargs" and so
// on.
struct ChatPrompt {
  RequestFields fields;
};

using Prompt = std::variant<TextPrompt, std::vector<TokenId>, ChatPrompt>;

// How a reply reaches its reader, which decides how large it may be.
enum class Delivery : std::uint8_t {
  kWhole,
  kStream,
  kInProcess,  // piece by piece, and never formatted
};

struct RequestOptions {
  FieldNames names;
  Delivery delivery = Delivery::kWhole;
  bool holds_streams = false;       // as a whole reply is held, because each event repeats all before it
  bool uses_model_defaults = true;  // for sampling, from generation_config.json
  bool cuts_to_fit = false;         // a `max_tokens` that the context has no room for, in place of refusing it
};

// The order is: constrain(), expect_calls() and truncate_prompts() if need be, tokenize() and add() for each prompt,
// and build(). The methods throw an ApiError that says what is wrong.
class RequestBuilder {
 public:
  // `model` must outlive the result.
  RequestBuilder(const ServedModel& model, int max_model_len, const RequestOptions& options);

  // Holds the replies to the form's grammar, if it has one.
  void constrain(AnswerForm form);
  // Looks for tool calls in the replies if the form allows them, and keeps the model from making any if it forbids
  // them.
  void expect_calls(const AnswerForm& form);
  // Keeps only that many of each prompt's last tokens.
  void truncate_prompts(int tokens) { kept_tokens_ = tokens; }

  // `field` is what errors call a prompt of text or token ids.
  [[nodiscard]] TokenizedPrompt tokenize(Prompt prompt, std::string_view field = "prompt");

  // Adds the prompt's `n` choices, and returns the first. With a seed, they are the same whatever else is in the batch,
  // and the first is that of n = 1. The first prompt's stop strings, special tokens and token rules apply to all.
  const Request& add(const TokenizedPrompt& prompt, const SamplingParams& params);

  [[nodiscard]] GenerationRequest build() && { return std::move(built_); }

 private:
  [[nodiscard]] TokenizedPrompt tokenize_whole(Prompt prompt, std::string_view field);
  void ban(std::string_view marker);
  void refuse_forced_length(const SamplingParams& params) const;
  void refuse_lost_logprobs(const Request& request) const;
  [[nodiscard]] std::optional<int> max_tokens_for(const TokenizedPrompt& prompt, const SamplingParams& params) const;
  void count_against_limits(const Request& request, int samples);

  const ServedModel& model_;
  int max_model_len_;
  RequestOptions options_;
  GenerationRequest built_;
  std::vector<TokenBias> bans_;
  std::optional<int> kept_tokens_;
  std::size_t prompt_tokens_ = 0;
  std::size_t prompt_logprobs_ = 0;
  std::size_t held_tokens_ = 0;
  std::size_t routed_experts_ = 0;
};

std::uint64_t fresh_bits();

}  // namespace moebius
