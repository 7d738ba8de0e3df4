#include "frontend/model/served_model.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/random.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_body.h"
#include "frontend/model/generation_config.h"
#include "text/own_templates.h"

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

std::string read_template_settings(const std::string& given) {
  std::string members;
  JsonWriter json(members);
  const auto settings = parse_object(given.empty() ? "{}" : given, "--default-chat-template-kwargs");
  for (const auto& [name, value] : members_of(*settings)) {
    json.key(name).raw(text_of(*value));
  }
  return members;
}

bool keeps_reasoning_in_content(std::string_view parser) {
  return parser == "minimax_m2_append_think" || parser == "minimax-append-think";
}

const ReasoningFormat& reasoning_format_for(std::string_view parser, const Tokenizer* tokenizer) {
  return reasoning_format_named(keeps_reasoning_in_content(parser) ? "minimax_m2" : parser, tokenizer);
}

std::string spelling_without_whitespace(const ToolFormat& format) {
  std::string text;
  for (const std::string_view part :
       {format.open, format.close, format.call.open, format.call.middle, format.call.close, format.parameter.open,
        format.parameter.middle, format.parameter.close}) {
    text.append(part).append("|");
  }
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

// One parser of vLLM's serves several models. A grammar must still give each the whitespace that it was trained on.
const ToolFormat* choose_tool_format(const ToolFormat* detected, const ToolFormat& named) {
  const bool agree =
      detected != nullptr && spelling_without_whitespace(*detected) == spelling_without_whitespace(named);
  if (detected != nullptr && !agree) {
    spdlog::warn("using --tool-call-parser {}, although the chat template spells calls as {} does", named.names[0],
                 detected->names[0]);
  }
  return agree ? detected : &named;
}

ReplySyntax choose_syntax(const ServedModel& model, const ServedModelOptions& options) {
  ReplySyntax syntax = model.chat_template ? recognise_syntax(*model.chat_template) : ReplySyntax();
  if (options.reasoning_parser) {
    const ReasoningFormat& named = reasoning_format_for(*options.reasoning_parser, &*model.tokenizer);
    if (syntax.reasoning != nullptr && syntax.reasoning->close != named.close) {
      spdlog::warn("using --reasoning-parser {}, although the chat template ends reasoning with {}",
                   *options.reasoning_parser, syntax.reasoning->close);
    }
    syntax.reasoning = &named;
  }
  if (options.tool_call_parser) {
    syntax.tools = choose_tool_format(syntax.tools, tool_format_named(*options.tool_call_parser, &*model.tokenizer));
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
  read_template_settings(options.template_settings);
  validate_generation_options(options);
  if (options.reasoning_parser) {
    reasoning_format_for(*options.reasoning_parser, nullptr);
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
                    .logprobs_mode = options.logprobs_mode,
                    .returns_sampling_mask = options.returns_sampling_mask,
                    .folder = std::filesystem::absolute(folder),
                    .hf_overrides = reading.hf_overrides};
  read_generation_config(model, options);
  if (options.seed) {
    model.next_seed = std::make_shared<std::atomic<std::uint64_t>>(mix_seed(*options.seed, 0));
  }
  const std::filesystem::path texts = options.tokenizer.value_or(folder);
  if (options.tokenizer && !Tokenizer::exists_in(texts)) {
    throw Error("--tokenizer names " + texts.string() + ", which has no tokenizer.json");
  }
  if (Tokenizer::exists_in(texts)) {
    model.tokenizer.emplace(texts);
    std::optional<std::string> source = read_template_source(options.chat_template);
    if (!source) {
      source = own_template_for(options.own_template);
    }
    model.chat_template = ChatTemplate::load(texts, source);
    model.template_settings = read_template_settings(options.template_settings);
    model.reasons_in_content = keeps_reasoning_in_content(options.reasoning_parser.value_or(""));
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
