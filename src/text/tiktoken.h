// Kimi's tokenizer, which comes as a tiktoken vocabulary and Python code. Private to this folder.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "text/tokenizer_config.h"

namespace moebius {

// What a tokenizer.json that gives the same tokens would hold. Throws an Error that names the file.
nlohmann::json read_tiktoken(const std::filesystem::path& file, const TokenizerConfig& config);

}  // namespace moebius
