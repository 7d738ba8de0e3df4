// A model as clients see it: its name, its shapes, and its way between text and tokens.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "model/spec.h"
#include "text/chat_template.h"
#include "text/grammar.h"
#include "text/reply_syntax.h"
#include "text/tokenizer.h"

namespace moebius {

struct SamplingSettings {
  float temperature = 1.0F;
  float top_p = 1.0F;
  int top_k = 0;
  float min_p = 0.0F;
  float repetition_penalty = 1.0F;
};

struct ServedModel {
  std::string name;
  ModelSpec spec;                      // with the end tokens of all the model's files
  std::optional<Tokenizer> tokenizer;  // without one, prompts are token ids and replies have no text
  std::optional<ChatTemplate> chat_template;
  ReplySyntax syntax;
  std::optional<GrammarCompiler> grammars;  // if it has a tokenizer and an end token

  // From generation_config.json, for requests that do not say.
  SamplingSettings defaults;
  std::optional<int> default_max_tokens;

  // Where `spec` came from.
  std::filesystem::path folder;
  std::string hf_overrides;
};

// Each overrules what the model's own files say.
struct ServedModelOptions {
  std::optional<std::string> chat_template;  // a file's path, or the template itself
  std::optional<std::string> reasoning_parser;
  std::optional<std::string> tool_call_parser;
};

// Throws an Error if a parser or the template's file does not exist. It needs no model, so it can precede a download.
void validate(const ServedModelOptions& options);

// Reads all but the weights. Validates too.
ServedModel read_served_model(std::string name, const std::filesystem::path& folder, const ModelOptions& reading,
                              const ServedModelOptions& options = {});

}  // namespace moebius
