#include "frontend/model/served_model.h"

#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "frontend/model/generation_config.h"

namespace moebius {
namespace {

std::optional<std::string> read_template_source(const std::optional<std::string>& given) {
  if (!given) {
    return std::nullopt;
  }
  std::error_code too_long;
  if (std::filesystem::is_regular_file(*given, too_long)) {
    return read_text_file(*given);
  }
  if (given->find('{') == std::string::npos) {
    throw Error("the chat template '" + *given + "' is neither a file nor Jinja: check the path");
  }
  return given;
}

// Leaves each once, in order. A configuration whose vocabulary was cut down still names its old ones, which go.
void prune_end_tokens(ModelSpec& spec) {
  std::set<TokenId> seen;
  for (const TokenId token : std::exchange(spec.end_tokens, {})) {
    if (token < spec.vocabulary && seen.insert(token).second) {
      spec.end_tokens.push_back(token);
    }
  }
}

ReplySyntax choose_syntax(const ServedModel& model, const ServedModelOptions& options) {
  ReplySyntax syntax = model.chat_template ? recognise_syntax(*model.chat_template) : ReplySyntax();
  if (options.reasoning_parser) {
    syntax.reasoning = &reasoning_format_named(*options.reasoning_parser, &*model.tokenizer);
  }
  if (options.tool_call_parser) {
    syntax.tools = &tool_format_named(*options.tool_call_parser, &*model.tokenizer);
  }
  if (syntax.tools != nullptr && syntax.tools->in_header &&
      (syntax.reasoning == nullptr || !syntax.reasoning->header)) {
    throw Error("this model's tool calls are named in the headers of its messages: pass --reasoning-parser gpt-oss");
  }
  return syntax;
}

// A chat model that was tuned from a base model often names the end of its turn in none of its settings.
void add_chat_end_tokens(ServedModel& model) {
  if (const std::optional<TokenId> token = model.tokenizer->end_token()) {
    model.spec.end_tokens.push_back(*token);
  }
  if (model.syntax.tools == nullptr) {
    return;
  }
  for (const std::string_view text : model.syntax.tools->end_tokens) {
    if (const std::optional<TokenId> token = model.tokenizer->token_for(text)) {
      model.spec.end_tokens.push_back(*token);
    }
  }
}

}  // namespace

void validate(const ServedModelOptions& options) {
  read_template_source(options.chat_template);
  if (options.reasoning_parser) {
    reasoning_format_named(*options.reasoning_parser);
  }
  if (options.tool_call_parser) {
    tool_format_named(*options.tool_call_parser);
  }
}

ServedModel read_served_model(std::string name, const std::filesystem::path& folder, const ModelOptions& reading,
                              const ServedModelOptions& options) {
  validate(options);
  ServedModel model{.name = std::move(name),
                    .spec = read_model_spec(folder, reading),
                    .folder = std::filesystem::absolute(folder),
                    .hf_overrides = reading.hf_overrides};
  read_generation_config(model);
  if (Tokenizer::exists_in(folder)) {
    model.tokenizer.emplace(folder);
    model.chat_template = ChatTemplate::load(folder, read_template_source(options.chat_template));
    model.syntax = choose_syntax(model, options);
    add_chat_end_tokens(model);
  }
  prune_end_tokens(model.spec);
  if (model.tokenizer && !model.spec.end_tokens.empty()) {
    model.grammars.emplace(*model.tokenizer, model.spec.vocabulary, model.spec.end_tokens, model.syntax.markers());
  }
  return model;
}

}  // namespace moebius
