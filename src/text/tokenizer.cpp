#include "text/tokenizer.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "bridge/bridge.h"
#include "text/tokenizer_recipe.h"

namespace moebius {
namespace {

// Far above any real vocabulary; keeps a damaged file from sizing the table.
constexpr std::uint32_t kMaxVocabulary = 1U << 24U;

// Prose has about four bytes a token, so a text with more than this for each one allowed is likely too long.
constexpr std::size_t kSuspectBytesPerToken = 6;
// Digits have one byte a token. Beyond this size a wasted tokenization costs too much memory to go by the likely.
constexpr std::size_t kCostlyTextBytes = 1U << 20U;
constexpr std::size_t kProbeBytes = 32U << 10U;
// Cutting a text splits a word, which makes some more tokens than it would have had.
constexpr std::size_t kTokensAddedByCut = 32;

template <typename Number>
std::vector<Number> array_in(const std::string& answer) {
  std::vector<Number> numbers(answer.size() / sizeof(Number));
  if (!numbers.empty()) {
    std::memcpy(numbers.data(), answer.data(), answer.size());
  }
  return numbers;
}

}  // namespace

struct Tokenizer::State {
  struct Token {
    std::string bytes;
    bool special = false;
  };

  // Null for an id that the tokenizer does not have.
  [[nodiscard]] const Token* find(TokenId token) const {
    return static_cast<std::size_t>(token) < tokens.size() ? &tokens[token] : nullptr;
  }

  static void add(void* state, std::uint32_t token, bridge::Bytes bytes, bool special) {
    auto& tokens = static_cast<State*>(state)->tokens;
    if (token < kMaxVocabulary) {
      tokens.resize(std::max<std::size_t>(tokens.size(), token + 1));
      tokens[token] = {std::string(bridge::text(bytes)), special};
    }
  }

  std::unique_ptr<bridge::TokenizerHandle, void (*)(bridge::TokenizerHandle*)> handle{nullptr,
                                                                                      bridge::moebius_tokenizer_close};
  std::vector<Token> tokens;
  std::optional<TokenId> end_token;
};

bool Tokenizer::exists_in(const std::filesystem::path& folder) {
  return is_present(folder / kTokenizerFile) || is_present(folder / kTiktokenFile);
}

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  if (!exists_in(folder)) {
    throw Error(folder.string() + " has no tokenizer.json: transformers writes one with tokenizer.save_pretrained()");
  }
  const TokenizerRecipe recipe = read_tokenizer_recipe(folder);
  const std::string failure = recipe.file.string() + " is damaged or unsupported";
  auto state = std::make_shared<State>();
  bridge::TokenizerHandle* handle = nullptr;
  bridge::call(failure, bridge::moebius_tokenizer_open, bridge::bytes(recipe.json), recipe.split_special_tokens,
               &handle);
  state->handle.reset(handle);
  bridge::call(failure, bridge::moebius_tokenizer_visit, handle, state.get(), State::add);
  if (recipe.end_token) {
    const auto found = array_in<TokenId>(
        bridge::call(failure, bridge::moebius_tokenizer_find, handle, bridge::bytes(*recipe.end_token)));
    state->end_token = found.empty() ? std::nullopt : std::optional(found.front());
  }
  state_ = std::move(state);
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, SpecialTokens special) const {
  return array_in<TokenId>(bridge::call("cannot tokenize the text", bridge::moebius_tokenizer_encode,
                                        state_->handle.get(), bridge::bytes(text), special == SpecialTokens::kWith));
}

std::vector<std::size_t> Tokenizer::locate(std::string_view text, SpecialTokens special) const {
  return array_in<std::size_t>(bridge::call("cannot tokenize the text", bridge::moebius_tokenizer_locate,
                                            state_->handle.get(), bridge::bytes(text),
                                            special == SpecialTokens::kWith));
}

std::optional<std::vector<TokenId>> Tokenizer::encode_within(std::size_t most_tokens, std::string_view text,
                                                             SpecialTokens special) const {
  const bool suspect = text.size() / (text.size() > kCostlyTextBytes ? 1 : kSuspectBytesPerToken) > most_tokens;
  std::size_t at_least = 0;
  for (std::string_view rest = text; suspect && rest.size() > kProbeBytes;) {
    std::size_t cut = kProbeBytes;
    while (cut < rest.size() && (static_cast<unsigned char>(rest[cut]) & 0xC0U) == 0x80U) {
      ++cut;
    }
    const std::size_t count = encode(rest.substr(0, cut), SpecialTokens::kWithout).size();
    at_least += count - std::min(count, kTokensAddedByCut);
    if (at_least > most_tokens) {
      return std::nullopt;
    }
    rest.remove_prefix(cut);
  }
  std::vector<TokenId> tokens = encode(text, special);
  return tokens.size() > most_tokens ? std::nullopt : std::optional(std::move(tokens));
}

std::string Tokenizer::decode(std::span<const TokenId> tokens, SpecialTokens special) const {
  return bridge::call("cannot decode the tokens", bridge::moebius_tokenizer_decode, state_->handle.get(),
                      bridge::tokens(tokens), special == SpecialTokens::kWith);
}

std::string_view Tokenizer::token_bytes(TokenId token) const {
  const State::Token* found = state_->find(token);
  return found == nullptr ? std::string_view() : found->bytes;
}

std::string Tokenizer::piece(TokenId token) const {
  return bridge::call("cannot look up the token", bridge::moebius_tokenizer_piece, state_->handle.get(), token);
}

std::optional<TokenId> Tokenizer::token_for(std::string_view text) const {
  const std::vector<TokenId> tokens = encode(text, SpecialTokens::kWithout);
  return tokens.size() == 1 ? std::optional(tokens.front()) : std::nullopt;
}

std::optional<TokenId> Tokenizer::end_token() const { return state_->end_token; }

const bridge::TokenizerHandle* Tokenizer::handle() const { return state_->handle.get(); }

bool Tokenizer::is_special(TokenId token) const {
  const State::Token* found = state_->find(token);
  return found != nullptr && found->special;
}

}  // namespace moebius
