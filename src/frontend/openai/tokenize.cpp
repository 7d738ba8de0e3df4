#include "frontend/openai/tokenize.h"

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_limits.h"

namespace moebius {

std::string tokenize_json(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto parsed = parse_object(body);
  const RequestFields fields(*parsed);
  check_model_name(fields, model);
  const std::vector<TokenId> tokens =
      fields.find("messages") != nullptr
          ? read_chat_prompt(fields, model, kMaxTokenizedTokens).tokens
          : encode_prompt("prompt", fields.required_string("prompt"), fields.flag("add_special_tokens", true), model,
                          kMaxTokenizedTokens);

  std::string out;
  JsonWriter json(out);
  json.begin_object().key("count").number(tokens.size()).key("max_model_len").number(max_model_len);
  json.key("tokens").numbers(tokens).key("token_strs");
  if (fields.flag("return_token_strs")) {
    json.begin_array();
    for (const TokenId token : tokens) {
      json.string(model.tokenizer->piece(token));
    }
    json.end_array();
  } else {
    json.null();
  }
  json.end_object();
  return out;
}

std::string detokenize_json(std::string_view body, const ServedModel& model) {
  const auto parsed = parse_object(body);
  const RequestFields fields(*parsed);
  check_model_name(fields, model);
  const std::vector<TokenId> tokens = read_token_ids(fields.require("tokens"));
  validate_token_ids(tokens, "tokens", model.spec.vocabulary);
  if (tokens.size() > kMaxTokenizedTokens) {
    fields.reject("tokens", "may have at most " + std::to_string(kMaxTokenizedTokens) + " ids");
  }
  const std::string text = tokenizer_for("tokens", model).decode(tokens, SpecialTokens::kWith);
  std::string out;
  JsonWriter(out).begin_object().key("prompt").string(text).end_object();
  return out;
}

}  // namespace moebius
