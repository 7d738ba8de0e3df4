// What transformers' AutoTokenizer takes from the files beside tokenizer.json. Private to this folder, because the JSON
// library's header is heavy.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace moebius {

// All but the first two take only the vocabulary, the merges and the post-processor from tokenizer.json.
enum class TokenizerClass : std::uint8_t { kAsSaved, kKimi, kGpt2, kGptNeoX, kQwen2, kQwen35, kLlama };

struct AddedToken {
  std::string content;
  bool special = true;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
  std::optional<bool> normalized;  // if not given, the opposite of `special`
};

struct NamedToken {
  std::string role;  // such as "eos_token"
  AddedToken token;
  bool assumed = false;  // by the class, since no file names one
};

struct TokenizerConfig {
  std::string model_type;
  TokenizerClass kind = TokenizerClass::kAsSaved;
  std::optional<bool> add_prefix_space;
  bool legacy = false;
  bool split_special_tokens = false;
  bool cleans_up_spaces = false;
  bool wants_mistral_regex = false;

  std::vector<NamedToken> named;
  bool leaves_pad_open = false;  // no file and no class gives a pad_token, or says that there is none
  std::vector<AddedToken> extra;
  std::map<std::int64_t, AddedToken> added;  // by id
  bool lists_all_added = false;              // or else tokenizer.json's own list goes over `added`

  nlohmann::json chat_template;  // null, a text, or named texts

  [[nodiscard]] const NamedToken* find(const std::string& role) const;

  // If that is left open, the pad token is the one in a tokenizer.json's "padding".
  void take_pad_token(const nlohmann::json& tokenizer);
};

// Throws an Error that names the file, or the setting that is not supported.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder);

// From a text, or from an object with "content". Throws the JSON library's exception for anything else.
AddedToken read_added_token(const nlohmann::json& token);

}  // namespace moebius
