// The tokenizer that transformers builds from a model's folder, which is seldom quite the one in its tokenizer.json.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace moebius {

inline constexpr std::string_view kTokenizerFile = "tokenizer.json";
inline constexpr std::string_view kTiktokenFile = "tiktoken.model";

struct TokenizerRecipe {
  std::string json;  // in the form of a tokenizer.json
  bool split_special_tokens = false;
  std::optional<std::string> end_token;
  std::filesystem::path file;  // that has the vocabulary
};

// The folder must have one of those two files. Throws an Error that names the file, or the setting that is not
// supported.
TokenizerRecipe read_tokenizer_recipe(const std::filesystem::path& folder);

}  // namespace moebius
