// Text to token ids and back, as transformers reads the model's files. Every method may be called from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace moebius {

namespace bridge {
struct TokenizerHandle;
}

// Encoding: whether to add those that the tokenizer puts around a text, such as a begin token. Special tokens spelled
// out in the text are recognised either way. Decoding: whether they appear in the text.
enum class SpecialTokens : std::uint8_t { kWithout, kWith };

class Tokenizer {
 public:
  // Whether a model's folder has a tokenizer. One that serves dummy weights may not.
  static bool exists_in(const std::filesystem::path& folder);

  explicit Tokenizer(const std::filesystem::path& folder);

  // Never truncates or pads. `text` must be UTF-8.
  [[nodiscard]] std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;

  // Nothing if there are more than `most_tokens`. The work that this takes is bounded by that number, not by the text.
  [[nodiscard]] std::optional<std::vector<TokenId>> encode_within(std::size_t most_tokens, std::string_view text,
                                                                  SpecialTokens special) const;

  // For each token that encode() gives, the character of `text` that it starts at or within.
  [[nodiscard]] std::vector<std::size_t> locate(std::string_view text, SpecialTokens special) const;

  // Always valid UTF-8. For a reply that arrives token by token, see StreamDecoder.
  [[nodiscard]] std::string decode(std::span<const TokenId> tokens, SpecialTokens special) const;

  // What a token adds to a text, which may be part of a character. Models pad their vocabulary beyond the tokenizer's:
  // such an id has no bytes, and decodes to nothing.
  [[nodiscard]] std::string_view token_bytes(TokenId token) const;

  // How tokenizer.json spells a token, such as "Ġthe".
  [[nodiscard]] std::string piece(TokenId token) const;

  // The token that `text` is encoded as, if it is just one.
  [[nodiscard]] std::optional<TokenId> token_for(std::string_view text) const;

  [[nodiscard]] bool is_special(TokenId token) const;

  // The one that the tokenizer's files call eos_token. The model's files may name others.
  [[nodiscard]] std::optional<TokenId> end_token() const;

 private:
  friend class GrammarCompiler;
  [[nodiscard]] const bridge::TokenizerHandle* handle() const;

  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moebius
