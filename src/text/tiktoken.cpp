#include "text/tiktoken.h"

#include <simdutf.h>

#include <algorithm>
#include <format>
#include <limits>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "text/marker_scanner.h"
#include "text/tokenizer_steps.h"

namespace moebius {
namespace {

using nlohmann::json;

constexpr std::string_view kKimiWords =
    R"([\p{Han}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// The ids after the vocabulary's, whether or not tokenizer_config.json names them.
constexpr std::size_t kReservedTokens = 256;
// Finding a token's merge takes time with the square of its length.
constexpr std::size_t kMaxTokenBytes = 1024;

constexpr std::size_t kNoRank = std::numeric_limits<std::size_t>::max();
using RanksOfTokens = std::unordered_map<std::string_view, std::size_t>;

// Each line has a token's bytes in base64, and its rank.
std::vector<std::string> read_ranked_tokens(const std::filesystem::path& file) {
  std::vector<std::string> tokens;
  std::istringstream lines(read_text_file(file));
  for (std::string text; std::getline(lines, text);) {
    const std::string_view line = trim(text);
    if (line.empty()) {
      continue;
    }
    const std::string_view code = line.substr(0, line.find(' '));
    std::string bytes(simdutf::maximal_binary_length_from_base64(code.data(), code.size()), '\0');
    const simdutf::result decoded = simdutf::base64_to_binary(code.data(), code.size(), bytes.data());
    if (decoded.error != simdutf::SUCCESS || decoded.count == 0 || decoded.count > kMaxTokenBytes ||
        trim(line.substr(code.size())) != std::to_string(tokens.size())) {
      throw Error(std::format("{} is damaged or unsupported: expected a token of 1 to {} bytes in base64, and rank {}",
                              file.string(), kMaxTokenBytes, tokens.size()));
    }
    bytes.resize(decoded.count);
    tokens.push_back(std::move(bytes));
  }
  return tokens;
}

// tiktoken always joins the two neighbours that make the token of lowest rank. Within a token that it goes on to make,
// that happens in the same order whatever surrounds it, so one pair alone ever makes it. Returns the length of that
// pair's first part, or 0 if there is none.
std::size_t last_merge_of(std::string_view token, const RanksOfTokens& ranks) {
  struct Part {
    std::size_t start;
    std::size_t rank;  // of this part with the next
  };
  std::vector<Part> parts;
  for (std::size_t start = 0; start <= token.size(); ++start) {
    parts.push_back({start, kNoRank});
  }
  const auto rank_pair = [&](std::size_t first) {
    const std::size_t start = parts[first].start;
    const auto found =
        first + 2 < parts.size() ? ranks.find(token.substr(start, parts[first + 2].start - start)) : ranks.end();
    parts[first].rank = found == ranks.end() ? kNoRank : found->second;
  };
  for (std::size_t first = 0; first < token.size(); ++first) {
    rank_pair(first);
  }
  while (parts.size() > 3) {
    const auto best = std::ranges::min_element(parts, {}, &Part::rank);
    if (best->rank == kNoRank) {
      return 0;
    }
    const std::size_t first = best - parts.begin();
    parts.erase(best + 1);
    rank_pair(first);
    rank_pair(first - std::min<std::size_t>(first, 1));
  }
  return parts.size() == 3 ? parts[1].start : 0;
}

// Byte-level BPE spells a printable byte as that character, and the others, in order, from U+0100 on.
std::string byte_level_spelling(std::string_view bytes) {
  std::string text;
  for (const char each : bytes) {
    const unsigned byte = static_cast<unsigned char>(each);
    const unsigned code = byte <= 0x20                   ? 0x100 + byte
                          : byte >= 0x7F && byte <= 0xA0 ? 0x121 + (byte - 0x7F)
                          : byte == 0xAD                 ? 0x143
                                                         : byte;
    if (code < 0x80) {
      text += each;
    } else {
      text += {static_cast<char>(0xC0U | (code >> 6U)), static_cast<char>(0x80U | (code & 0x3FU))};
    }
  }
  return text;
}

json bpe_of(const std::vector<std::string>& tokens, const std::filesystem::path& file) {
  RanksOfTokens ranks;
  for (const std::string& token : tokens) {
    ranks.emplace(token, ranks.size());
  }
  if (ranks.size() != tokens.size() || std::ranges::count(tokens, 1U, &std::string::size) != 256) {
    throw Error(file.string() + " is damaged or unsupported: it must have each byte as a token, and no token twice");
  }
  json vocabulary = json::object();
  json merges = json::array();
  for (const std::string_view token : tokens) {
    vocabulary.emplace(byte_level_spelling(token), vocabulary.size());
    if (const std::size_t cut = last_merge_of(token, ranks); cut > 0) {
      merges.push_back(
          json::array({byte_level_spelling(token.substr(0, cut)), byte_level_spelling(token.substr(cut))}));
    }
  }
  // tiktoken takes a word that is a token whole, even if no merges lead to it.
  return {{"type", "BPE"}, {"ignore_merges", true}, {"vocab", std::move(vocabulary)}, {"merges", std::move(merges)}};
}

}  // namespace

json read_tiktoken(const std::filesystem::path& file, const TokenizerConfig& config) {
  const std::vector<std::string> tokens = read_ranked_tokens(file);
  json added = json::array();
  for (std::size_t id = tokens.size(); id < tokens.size() + kReservedTokens; ++id) {
    const auto named = config.added.find(static_cast<std::int64_t>(id));
    const AddedToken token =
        named == config.added.end() ? AddedToken{std::format("<|reserved_token_{}|>", id)} : named->second;
    added.push_back({{"id", id}, {"content", token.content}, {"special", token.special}});
  }
  return {{"model", bpe_of(tokens, file)},
          {"pre_tokenizer", words_as_bytes(kKimiWords, false)},
          {"decoder", byte_level_step(true, true)},
          {"added_tokens", std::move(added)}};
}

}  // namespace moebius
