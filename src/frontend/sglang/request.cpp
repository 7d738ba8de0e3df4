#include "frontend/sglang/request.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/request_builder.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_limits.h"
#include "frontend/sglang/reply.h"

namespace moebius {
namespace {

constexpr int kDefaultNewTokens = 128;
constexpr FieldNames kSglangNames{.logprobs = "logprob_start_len",
                                  .max_tokens = "sampling_params.max_new_tokens",
                                  .min_tokens = "min_new_tokens",
                                  .named_tokens = "token_ids_logprob"};

constexpr auto kNotInGenerate = std::to_array<Unsupported>({
    {"input_embeds"},
    {"image_data", "[]"},
    {"video_data", "[]"},
    {"audio_data", "[]"},
    {"lora_path", R"("")"},
    {"lora_id"},
    {"custom_logit_processor"},
    {"token_ids_logprob_rows"},
    {"return_hidden_states", "false"},
    {"return_entropy", "false"},
    {"return_indexer_topk", "false"},
    {"return_flat_raw_top_logprobs", "false"},
    {"return_flat_raw_output_top_logprobs", "false"},
    {"max_thinking_tokens"},
    {"session_params", "{}"},
    {"bootstrap_host"},
    {"priority", "0"},
    {"watermark", "false"},
});
constexpr auto kNotInSamplingParams =
    std::to_array<Unsupported>({{"stop_regex", "[]"}, {"structural_tag"}, {"beam_width", "1"}, {"watermark"}});

// In a batch, each of these may be a list with an item for each prompt.
constexpr auto kByPrompt = std::to_array<std::string_view>(
    {"rid", "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "logprobs_mode",
     "return_sampling_mask", "sampling_logprobs_mode", "cache_salt", "extra_key"});
// So may sampling_params, but a GenerationRequest has only one of each of these.
constexpr auto kSameInABatch = std::to_array<std::string_view>(
    {"n", "stop", "no_stop_trim", "skip_special_tokens", "min_new_tokens", "json_schema", "regex", "ebnf",
     "include_stop_str_in_output", "min_tokens", "allowed_token_ids", "bad_words", "structured_outputs"});

bool is_list(const Json* value) { return value != nullptr && kind_of(*value) == JsonKind::kList; }

// One prompt's token ids are a list themselves.
bool has_one_each(std::string_view name, const Json* value) {
  return is_list(value) && (name != "token_ids_logprob" || (size_of(*value) > 0 && is_list(&item_of(*value, 0))));
}

RequestFields sampling_of(const RequestFields& fields, std::size_t prompt) {
  const Json* given = fields.find("sampling_params");
  return is_list(given) && size_of(*given) > prompt
             ? RequestFields(item_of(*given, prompt), "sampling_params[" + std::to_string(prompt) + "]")
             : fields.object("sampling_params");
}

void require_one_each(const RequestFields& fields, std::string_view name, std::size_t prompts) {
  if (const Json* given = fields.find(name); has_one_each(name, given) && size_of(*given) != prompts) {
    fields.reject(name, "is a list, and so needs one item for each of the " + std::to_string(prompts) + " prompts");
  }
}

// Those of kByPrompt, as if the prompt had been sent alone.
std::shared_ptr<const Json> own_fields(const RequestFields& fields, std::size_t prompt) {
  std::string text;
  JsonWriter json(text);
  json.begin_object();
  for (const std::string_view name : kByPrompt) {
    if (const Json* given = fields.find(name)) {
      json.key(name).raw(text_of(has_one_each(name, given) ? item_of(*given, prompt) : *given));
    }
  }
  json.end_object();
  return parse_object(text);
}

void require_same(const RequestFields& sampling, const RequestFields& first) {
  for (const std::string_view name : kSameInABatch) {
    const Json* own = sampling.find(name);
    const Json* theirs = first.find(name);
    if (own != theirs && (own == nullptr || theirs == nullptr || text_of(*own) != text_of(*theirs))) {
      sampling.reject(name, "must be the same for all the prompts of a batch: send them apart");
    }
  }
}

// Here alone a null is not the same as nothing: it lifts the limit.
bool has_own_limit(const RequestFields& sampling) { return member_of(sampling.json(), "max_new_tokens") != nullptr; }

// vLLM's names count where SGLang's are missing.
FieldNames names_in(const RequestFields& sampling) {
  FieldNames names = kSglangNames;
  if (!has_own_limit(sampling) && sampling.find("max_tokens") != nullptr) {
    names.max_tokens = "sampling_params.max_tokens";
  }
  if (sampling.find(names.min_tokens) == nullptr) {
    names.min_tokens = "min_tokens";
  }
  return names;
}

SamplingParams read_sglang_params(const RequestFields& sampling, const ServedModel& model, int max_model_len) {
  refuse(sampling, kNotInSamplingParams);
  SamplingParams params = read_sampling_params(sampling, model, names_in(sampling));
  if (params.top_k >= model.spec.vocabulary) {
    params.top_k = 0;
  }
  read_vllm_params(sampling, params);
  if (const auto seed = sampling.bits("sampling_seed")) {
    params.seed = seed;
  }
  params.max_tokens = has_own_limit(sampling)
                          ? read_reply_limit(sampling, "max_new_tokens", 0, max_model_len)
                          : read_reply_limit(sampling, "max_tokens", 0, max_model_len).value_or(kDefaultNewTokens);
  params.until_full = !params.max_tokens;
  return params;
}

void read_logprobs(const RequestFields& own, const RequestFields& sampling, SglangPrompt& prompt,
                   SamplingParams& params) {
  prompt.logprobs = own.flag("return_logprob");
  if (!prompt.logprobs) {
    return;
  }
  const int length = static_cast<int>(prompt.tokens.size());
  const int start = own.integer("logprob_start_len", -1, length).value_or(-1);
  prompt.logprobs_from = start == -1 ? length : start;
  params.prompt_logprobs = prompt.logprobs_from + 1 < length;
  // slime's trainer works its logprobs out over the kept tokens.
  const LogprobsMode usual = prompt.kept.top_p_ids ? LogprobsMode::kProcessed : LogprobsMode::kTempered;
  params.logprobs_mode = read_logprobs_mode(own, read_logprobs_mode(sampling, usual));
  params.top_logprobs = own.integer("top_logprobs_num", 0, kMaxTopLogprobs).value_or(0);
  prompt.top_logprobs = params.top_logprobs > 0;
  if (const Json* named = own.find("token_ids_logprob")) {
    params.named_tokens = read_token_ids(*named);
    prompt.named_logprobs = !params.named_tokens.empty();
  }
}

Prompt read_input(const RequestFields& fields, std::string_view field, const Json& given) {
  if (field == "input_ids") {
    return read_token_ids(given);
  }
  if (kind_of(given) != JsonKind::kString) {
    fields.reject(field, "must be a string or a list of strings");
  }
  return TextPrompt{string_of(given), fields.flag("add_special_tokens", true)};
}

}  // namespace

GenerationRequest read_generate_request(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  refuse(fields, kNotInGenerate);
  // Some clients send the text beside its tokens.
  const std::string_view field = fields.find("input_ids") != nullptr ? "input_ids" : "text";
  if (fields.find(field) == nullptr) {
    fields.reject("input_ids", "or `text` is required");
  }
  const RequestFields first = sampling_of(fields, 0);
  const SamplingParams common = read_sglang_params(first, model, max_model_len);
  const int samples = common.n;
  const std::vector<const Json*> batch = read_prompts(fields, field, samples);
  const bool is_batch = batch.front() != fields.find(field);
  require_one_each(fields, "sampling_params", batch.size());
  for (const std::string_view name : kByPrompt) {
    require_one_each(fields, name, batch.size());
  }

  // As in SGLang, the model's generation_config.json has no say: a trainer gets the distribution that it asked for.
  const Delivery delivery = fields.flag("stream") ? Delivery::kStream : Delivery::kWhole;
  RequestBuilder builder(
      model, max_model_len,
      {.names = names_in(first), .delivery = delivery, .holds_streams = true, .uses_model_defaults = false});
  builder.constrain(read_answer_form(first, model));

  std::vector<ChoiceName> names;
  std::vector<SglangPrompt> prompts;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const RequestFields sampling = sampling_of(fields, index);
    require_same(sampling, first);
    SamplingParams params =
        &sampling.json() == &first.json() ? common : read_sglang_params(sampling, model, max_model_len);
    params.return_routed_experts = fields.flag("return_routed_experts");

    const auto own_json = own_fields(fields, index);
    const RequestFields own(*own_json);
    const TokenizedPrompt input = builder.tokenize(read_input(fields, field, *batch[index]), field);
    SglangPrompt& prompt = prompts.emplace_back(input.tokens);
    prompt.kept = read_kept_forms(fields, own, sampling);
    params.kept_tokens = prompt.kept.wanted();
    read_logprobs(own, sampling, prompt, params);
    read_cache_keys(own, params);
    if (params.return_routed_experts) {
      const int length = static_cast<int>(prompt.tokens.size());
      const int start = fields.integer("routed_experts_start_len", -1, length).value_or(0);
      prompt.routed_experts_from = start == -1 ? length - 1 : start;
    }
    if (builder.add(input, params).lists.kept == KeptTokens::kNone) {
      if (prompt.kept.mask != KeptForms::Mask::kNone) {
        own.reject("return_sampling_mask",
                   "needs a `top_k`, a `top_p` or a `min_p`, or it would be the whole vocabulary");
      }
      prompt.kept = {};  // as slime expects
    }

    const std::string rid = read_name(own, "rid").value_or("");
    const std::string of_prompt = is_batch && !is_list(fields.find("rid")) ? "_" + std::to_string(index) : "";
    for (int sample = 0; sample < samples; ++sample) {
      names.push_back({rid, samples == 1 ? of_prompt : of_prompt + "_" + std::to_string(sample)});
    }
  }
  GenerationRequest request = std::move(builder).build();
  request.names = std::move(names);
  request.format = make_generate_format(model, std::move(prompts),
                                        {.names = request.names,
                                         .samples = samples,
                                         .stream_interval = first.integer("stream_interval", 1).value_or(1),
                                         .is_list = is_batch || samples > 1,
                                         .text_in_logprobs = fields.flag("return_text_in_logprobs"),
                                         .prompt_ids = fields.flag("return_prompt_token_ids")});
  return request;
}

}  // namespace moebius
