#include "frontend/openai/request.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/request_builder.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/request_limits.h"
#include "frontend/openai/reply.h"

namespace moebius {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr float kBan = -100.0F;
constexpr FieldNames kOpenAiNames{.logprobs = "logprobs", .max_tokens = "max_tokens", .min_tokens = "min_tokens"};

constexpr auto kUnsupported = std::to_array<Unsupported>({
    {"use_beam_search", "false"},
    {"bad_words", "[]"},
    {"allowed_token_ids"},
    {"logits_processors", "[]"},
    {"custom_logit_processor"},
    {"structural_tag"},
    {"thinking_token_budget"},
    {"functions", "[]"},
    {"function_call", R"("none")", R"("auto")"},
    {"web_search_options"},
    {"modalities", R"(["text"])"},
    {"audio"},
    {"verbosity", R"("medium")"},
    {"suffix", R"("")"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"truncate_prompt_tokens"},
    {"chat_template"},
    {"priority", "0"},
    {"lora_path", R"("")"},
    {"stop_regex", "[]"},
    {"logprob_token_ids", "[]"},
    {"repetition_detection"},
    {"kv_transfer_params", "{}"},
    {"cache_salt", R"("")"},
});
constexpr auto kOnlyInChats = std::to_array<Unsupported>(
    {{"tools", "[]"}, {"documents", "[]"}, {"continue_final_message", "false"}, {"top_logprobs", "0"}});
constexpr auto kOnlyInCompletions = std::to_array<Unsupported>({{"echo", "false"}});

std::optional<int> read_max_tokens(const RequestFields& fields, int lowest, int max_model_len) {
  const std::string_view name = fields.find("max_completion_tokens") ? "max_completion_tokens" : "max_tokens";
  return read_reply_limit(fields, name, lowest, max_model_len);
}

OpenAiReplyOptions read_reply_options(const RequestFields& fields) {
  const RequestFields stream_options = fields.object("stream_options");
  const bool usage = stream_options.flag("include_usage");
  const int samples = fields.integer("n", 1, kMaxSamples).value_or(1);
  if (fields.integer("best_of", 1).value_or(1) > samples) {
    fields.reject("best_of", "cannot be above `n`: ask for that many, and choose by their logprobs");
  }
  return {.id = fresh_bits(),
          .samples = samples,
          .token_ids = fields.flag("return_token_ids"),
          .tokens_as_ids = fields.flag("return_tokens_as_token_ids"),
          .layouts = fields.flag("return_layout"),
          .usage_chunk = usage,
          .usage_in_every_chunk = stream_options.flag("continuous_usage_stats") && usage};
}

// What completions and chats have in common.
class RequestReader : public RequestBuilder {
 public:
  RequestReader(const RequestFields& fields, const ServedModel& model, int max_model_len)
      : RequestBuilder(model, max_model_len, kOpenAiNames), fields_(fields) {
    check_model_name(fields, model);
    refuse(fields, kUnsupported);
    request = read_sampling(fields, model.spec, model.defaults, kOpenAiNames.min_tokens);
    reply = read_reply_options(fields);
    parsed.text = read_text_options(fields, model, kOpenAiNames.min_tokens);
    parsed.stream = fields.flag("stream");
    seed_ = fields.bits("seed");
  }

  void apply(AnswerForm form) {
    parsed.text.calls = form.calls;
    parsed.text.only_one_call = form.only_one_call;
    reply.named_tool = form.named_tool;
    if (form.forbids_calls && !form.constraint && model().syntax.tools != nullptr) {
      ban(model().syntax.tools->open);
    }
    constrain(std::move(form), fields_);
  }

  void add_prompt(const std::vector<TokenId>& prompt, std::string_view field) {
    add_choices(request, prompt, field, reply.samples, seed_);
  }

  // If it is one token.
  void ban(std::string_view marker) {
    const std::vector<TokenId> tokens = tokenizer_for("tools", model()).encode(marker, SpecialTokens::kWithout);
    if (tokens.size() == 1 && tokens.front() < model().spec.vocabulary) {
      request.logit_bias.push_back({tokens.front(), kBan});
    }
  }

  Request request;  // what every choice has
  OpenAiReplyOptions reply;

 private:
  const RequestFields& fields_;
  std::optional<std::uint64_t> seed_;
};

OpenAiPrompt read_prompt(const RequestFields& fields, const Json& given, const ServedModel& model, int max_model_len) {
  const bool is_text = kind_of(given) == JsonKind::kString;
  if (!is_text && kind_of(given) != JsonKind::kList) {
    fields.reject("prompt", "must be a string or a list of token ids, or a list of those");
  }
  OpenAiPrompt prompt{is_text ? read_text_prompt(fields, string_of(given), model, max_model_len)
                              : fields.token_ids("prompt", given, model.spec.vocabulary)};
  if (fields.flag("echo")) {
    // One that is too long is about to be refused.
    const bool decodes = model.tokenizer && std::ssize(prompt.tokens) <= max_model_len;
    prompt.echo = is_text   ? std::string(string_of(given))
                  : decodes ? model.tokenizer->decode(prompt.tokens, SpecialTokens::kWith)
                            : "";
  }
  return prompt;
}

}  // namespace

GenerationRequest read_completion_request(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  RequestReader reader(fields, model, max_model_len);
  refuse(fields, kOnlyInChats, " in completions");
  reader.apply(read_answer_form(fields, model));

  Request& request = reader.request;
  const std::optional<int> top_logprobs = fields.integer("logprobs", 0, kMaxTopLogprobs);
  reader.reply.logprobs = top_logprobs.has_value();
  request.sampling.top_logprobs = top_logprobs.value_or(0);
  request.prompt_logprobs = fields.flag("echo") && top_logprobs;
  request.max_tokens = read_max_tokens(fields, 0, max_model_len).value_or(kDefaultCompletionTokens);

  std::vector<OpenAiPrompt> prompts;
  for (const Json* given : read_prompts(fields, "prompt", reader.reply.samples)) {
    prompts.push_back(read_prompt(fields, *given, model, max_model_len));
    reader.add_prompt(prompts.back().tokens, "prompt");
  }
  reader.parsed.format = make_completion_format(model, std::move(prompts), reader.reply);
  return std::move(reader.parsed);
}

GenerationRequest read_chat_request(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  RequestReader reader(fields, model, max_model_len);
  refuse(fields, kOnlyInCompletions, " in chats");
  reader.apply(read_answer_form(fields, model));
  if (reader.parsed.constraint && fields.flag("continue_final_message")) {
    fields.reject("continue_final_message",
                  "cannot be combined with `" + reader.parsed.constraint->field + "`, which needs a whole answer");
  }

  Request& request = reader.request;
  reader.reply.logprobs = fields.flag("logprobs");
  reader.reply.hide_reasoning = !fields.flag("include_reasoning", true);
  request.sampling.top_logprobs = fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (request.sampling.top_logprobs > 0 && !reader.reply.logprobs) {
    fields.reject("top_logprobs", "needs `logprobs` to be true");
  }
  request.max_tokens = read_max_tokens(fields, 1, max_model_len);

  ChatPrompt prompt = read_chat_prompt(fields, model, max_model_len);
  if (!request.max_tokens && model.default_max_tokens &&
      *model.default_max_tokens < max_model_len - std::ssize(prompt.tokens)) {
    request.max_tokens = std::max(*model.default_max_tokens, request.min_tokens);
  }
  if (prompt.forbids_reasoning) {
    reader.ban(kReasoningOpen);
  }
  reader.parsed.text.reasoning = prompt.reasoning;
  reader.parsed.text.separate_reasoning = fields.flag("separate_reasoning", true);
  if (reader.parsed.constraint) {
    reader.parsed.constraint->reasoning = prompt.reasoning;
  }
  reader.add_prompt(prompt.tokens, "messages");
  reader.parsed.format = make_chat_format(model, {{std::move(prompt.tokens)}}, reader.reply);
  return std::move(reader.parsed);
}

}  // namespace moebius
