// A model as clients see it: its name, its shapes, and its way between text and tokens.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/model/logprobs_mode.h"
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
  std::vector<std::string> other_names;  // that requests may use; replies have `name`
  ModelSpec spec;                        // with the end tokens of all the model's files
  std::optional<Tokenizer> tokenizer;    // without one, prompts are token ids and replies have no text
  std::optional<ChatTemplate> chat_template;
  std::string template_settings;  // members of a JSON object, which a request's own overrule
  ReplySyntax syntax;
  bool reasons_in_content = false;  // a chat's reasoning stays there, with both markers, unless the request says not
  std::optional<GrammarCompiler> grammars;  // if it has a tokenizer and an end token

  // From generation_config.json, for requests that do not say.
  SamplingSettings defaults;
  std::optional<int> default_max_tokens;
  // If the server has a seed, this counts up from it, once for each prompt that has none of its own.
  std::shared_ptr<std::atomic<std::uint64_t>> next_seed;

  // For Python and the routes that vLLM has.
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  bool returns_sampling_mask = false;

  // Where `spec` came from.
  std::filesystem::path folder;
  std::string hf_overrides;
};

// Each overrules what the model's own files say.
struct ServedModelOptions {
  std::optional<std::string> chat_template;  // a file's path, or the template itself
  std::optional<std::string> reasoning_parser;
  std::optional<std::string> tool_call_parser;
  std::optional<std::string> tokenizer;    // the folder of the tokenizer and its template
  std::string own_template;                // a model_type whose built-in template to use, unless one is given
  std::string template_settings;           // a JSON object
  std::string generation_config = "auto";  // or "vllm" for no defaults, or the folder of a generation_config.json
  std::string generation_overrides;        // a JSON object
  std::optional<std::uint64_t> seed;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  bool returns_sampling_mask = false;
};

// Throws an Error if a parser or a file does not exist, or JSON is wrong. It needs no model, so it can precede a
// download.
void validate(const ServedModelOptions& options);

// Reads all but the weights. Validates too.
ServedModel read_served_model(std::string name, const std::filesystem::path& folder, const ModelOptions& reading,
                              const ServedModelOptions& options = {});

}  // namespace moebius
