#include "frontend/vllm/request.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/request_builder.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/vllm/reply.h"

namespace moebius {
namespace {

constexpr FieldNames kTokensNames{.logprobs = "sampling_params.prompt_logprobs",
                                  .max_tokens = "sampling_params.max_tokens"};

constexpr auto kNotInTokensRequest = std::to_array<Unsupported>({{"features"}, {"kv_transfer_params", "{}"}});
constexpr auto kNotInTokensParams = std::to_array<Unsupported>({{"logprob_token_ids", "[]"},
                                                                {"logits_processors", "[]"},
                                                                {"repetition_detection"},
                                                                {"extra_args", "{}"},
                                                                {"max_new_tokens"},
                                                                {"min_new_tokens", "0"},
                                                                {"sampling_seed"}});

}  // namespace

GenerationRequest read_tokens_request(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  const RequestFields sampling = fields.object("sampling_params");
  check_model_name(fields, model);
  refuse(fields, kNotInTokensRequest);
  refuse(sampling, kNotInTokensParams);

  SamplingParams params = read_sampling_params(sampling, model, kTokensNames);
  read_vllm_params(sampling, params);
  read_cache_keys(fields, params);
  params.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(0);
  params.max_tokens = read_reply_limit(sampling, "max_tokens", 1, max_model_len);
  params.until_full = !params.max_tokens;
  const bool wants_mask =
      sampling.flag("return_sampling_mask", fields.flag("return_sampling_mask", model.returns_sampling_mask));
  params.kept_tokens = wants_mask ? KeptTokens::kIds : KeptTokens::kNone;

  TokensReplyOptions reply{.id = read_name(fields, "request_id").value_or(""),
                           .samples = params.n,
                           .logprobs = sampling.integer("logprobs", 0, kMaxTopLogprobs),
                           .prompt_logprobs = sampling.integer("prompt_logprobs", 0, kMaxTopLogprobs),
                           .usage_chunk = fields.object("stream_options").flag("include_usage")};
  params.top_logprobs = std::max(reply.logprobs.value_or(0), reply.prompt_logprobs.value_or(0));
  params.prompt_logprobs = reply.prompt_logprobs.has_value();
  if (reply.logprobs) {
    params.logprobs_mode = read_logprobs_mode(sampling, read_logprobs_mode(fields, model.logprobs_mode));
  }

  const Delivery delivery = fields.flag("stream") ? Delivery::kStream : Delivery::kWhole;
  RequestBuilder builder(model, max_model_len,
                         {.names = kTokensNames, .delivery = delivery, .uses_model_defaults = false});
  builder.constrain(read_answer_form(sampling, model));
  const Request& first =
      builder.add(builder.tokenize(read_token_ids(fields.require("token_ids")), "token_ids"), params);
  reply.prompt_tokens = first.prompt.size();
  reply.sampling_mask = first.lists.kept != KeptTokens::kNone;

  GenerationRequest request = std::move(builder).build();
  request.names.assign(params.n, {.given = reply.id});
  request.format = make_tokens_format(model, std::move(reply));
  return request;
}

}  // namespace moebius
