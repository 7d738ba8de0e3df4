#include "text/tokenizer_recipe.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <format>
#include <iterator>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"
#include "text/tiktoken.h"
#include "text/tokenizer_config.h"
#include "text/tokenizer_steps.h"

namespace moebius {
namespace {

using nlohmann::json;

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

// transformers applies fix_mistral_regex only to larger ones.
constexpr std::size_t kLargestVocabularyBeforeMistral = 100'000;

bool is_bpe(const json& tokenizer) { return tokenizer.at("model").contains("merges"); }

// Some checkpoints name a class that cannot spell their vocabulary. transformers lists those that it knows of, such as
// DeepSeek's, and takes their tokenizer.json as it is; for the others it loses every space.
bool suits(TokenizerClass kind, const json& tokenizer) {
  const bool is_byte_level = tokenizer.value("decoder", json()).dump().find("\"ByteLevel\"") != std::string::npos;
  return kind != TokenizerClass::kAsSaved && kind != TokenizerClass::kKimi && is_bpe(tokenizer) &&
         is_byte_level == (kind != TokenizerClass::kLlama);
}

void rebuild_byte_level(const TokenizerConfig& config, json& tokenizer) {
  const bool adds_space = config.add_prefix_space.value_or(false);
  tokenizer["normalizer"] = config.kind == TokenizerClass::kGpt2 ? json() : json{{"type", "NFC"}};
  tokenizer["pre_tokenizer"] = byte_level_step(adds_space, true);
  tokenizer["decoder"] = byte_level_step(true, true);
  if (config.kind == TokenizerClass::kQwen2 || config.kind == TokenizerClass::kQwen35) {
    tokenizer["pre_tokenizer"] =
        words_as_bytes(config.kind == TokenizerClass::kQwen2 ? kQwen2Words : kQwen35Words, adds_space);
  }
  if (config.kind == TokenizerClass::kGptNeoX) {
    tokenizer["post_processor"] = nullptr;
  }
}

void rebuild_llama(const TokenizerConfig& config, json& tokenizer) {
  const bool adds_space = config.add_prefix_space.value_or(true);
  const char* with_space = config.legacy ? "always" : "first";
  tokenizer["model"].update({{"fuse_unk", true}, {"byte_fallback", true}});
  tokenizer["normalizer"] = nullptr;
  tokenizer["pre_tokenizer"] = {{"type", "Metaspace"},
                                {"replacement", "▁"},
                                {"prepend_scheme", adds_space ? with_space : "never"},
                                {"split", false}};
  json steps = json::parse(
      R"([{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}])");
  if (adds_space) {
    steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  tokenizer["decoder"] = {{"type", "Sequence"}, {"decoders", std::move(steps)}};
}

void rebuild_pipeline(const TokenizerConfig& config, json& tokenizer) {
  json model = {{"type", "BPE"}};
  for (const char* key : {"vocab", "merges"}) {
    model[key] = std::move(tokenizer["model"].at(key));
  }
  tokenizer["model"] = std::move(model);
  if (config.kind == TokenizerClass::kLlama) {
    rebuild_llama(config, tokenizer);
  } else {
    rebuild_byte_level(config, tokenizer);
  }
}

// In the order that transformers adds them. A token's first mention gives it the next id, unless the vocabulary has it,
// and its last mention gives it its flags.
std::vector<AddedToken> list_added_tokens(TokenizerConfig& config, const json& saved, bool is_rebuilt) {
  std::vector<AddedToken> tokens;
  for (const json& token : saved) {
    if (!is_rebuilt) {
      tokens.push_back(read_added_token(token));
    }
    if (!config.lists_all_added) {
      config.added[token.at("id").get<std::int64_t>()] = read_added_token(token);
    }
  }
  const std::size_t kept = tokens.size();
  for (const auto& [id, token] : config.added) {
    tokens.push_back(token);
  }

  std::set<std::string> listed;
  for (const AddedToken& token : tokens) {
    listed.insert(token.content);
  }
  std::vector<AddedToken> special;
  std::set<std::string> with_roles;
  for (const NamedToken& named : config.named) {
    special.push_back(named.token);
    with_roles.insert(named.token.content);
  }
  special.insert(special.end(), config.extra.begin(), config.extra.end());
  std::ranges::copy_if(special, std::back_inserter(tokens),
                       [&](const AddedToken& token) { return !listed.contains(token.content); });
  for (std::size_t i = kept; i < tokens.size(); ++i) {
    tokens[i].special = tokens[i].special || with_roles.contains(tokens[i].content);
  }
  if (is_rebuilt && config.kind == TokenizerClass::kQwen2) {
    for (const AddedToken& token : special) {
      tokens.push_back({token.content});
    }
  }
  return tokens;
}

json write_added_tokens(const std::vector<AddedToken>& tokens) {
  json list = json::array();
  for (const AddedToken& token : tokens) {
    list.push_back({{"id", 0},  // the library assigns its own
                    {"content", token.content},
                    {"special", token.special},
                    {"single_word", token.single_word},
                    {"lstrip", token.lstrip},
                    {"rstrip", token.rstrip},
                    {"normalized", token.normalized.value_or(!token.special)}});
  }
  return list;
}

// A class's guess at the end token is worthless if no file has that token, since the model never learnt it.
std::optional<std::string> choose_end_token(const TokenizerConfig& config, const json& vocabulary) {
  const NamedToken* end = config.find("eos_token");
  if (end == nullptr) {
    return std::nullopt;
  }
  const std::string& content = end->token.content;
  const bool is_known = vocabulary.contains(content) || std::ranges::any_of(config.added, [&](const auto& entry) {
                          return entry.second.content == content;
                        });
  return is_known || !end->assumed ? std::optional(content) : std::nullopt;
}

TokenizerRecipe write_recipe(TokenizerConfig config, json tokenizer) {
  if (config.cleans_up_spaces && !is_bpe(tokenizer)) {
    throw Error("tokenizer_config.json: clean_up_tokenization_spaces is not supported; set it to false");
  }
  if (config.wants_mistral_regex && tokenizer.at("model").at("vocab").size() > kLargestVocabularyBeforeMistral) {
    throw Error("tokenizer_config.json: fix_mistral_regex is not supported; put the right pattern in tokenizer.json");
  }
  config.take_pad_token(tokenizer);
  // transformers pads and truncates only when a call asks for it.
  tokenizer["padding"] = nullptr;
  tokenizer["truncation"] = nullptr;

  const bool is_rebuilt = suits(config.kind, tokenizer);
  if (is_rebuilt) {
    rebuild_pipeline(config, tokenizer);
  }
  tokenizer["added_tokens"] = write_added_tokens(list_added_tokens(config, tokenizer["added_tokens"], is_rebuilt));
  return {tokenizer.dump(), config.split_special_tokens, choose_end_token(config, tokenizer.at("model").at("vocab"))};
}

}  // namespace

TokenizerRecipe read_tokenizer_recipe(const std::filesystem::path& folder) {
  TokenizerConfig config = read_tokenizer_config(folder);
  const bool is_tiktoken = config.kind == TokenizerClass::kKimi && is_present(folder / kTiktokenFile);
  const std::filesystem::path file = folder / (is_tiktoken ? kTiktokenFile : kTokenizerFile);
  if (!is_present(file)) {
    throw Error(std::format(
        "{} does not say how to split a text into words. It is read only as Kimi's, whose tokenizer_class is "
        "TikTokenTokenizer: save any other as a tokenizer.json",
        (folder / kTiktokenFile).string()));
  }
  try {
    json tokenizer = is_tiktoken ? read_tiktoken(file, config) : parse_json_object(read_text_file(file), file.string());
    TokenizerRecipe recipe = write_recipe(std::move(config), std::move(tokenizer));
    recipe.file = file;
    return recipe;
  } catch (const json::exception& error) {
    throw Error(std::format("{} is damaged or unsupported: {}", file.string(), error.what()));
  }
}

}  // namespace moebius
