// Which tokens may come next if a text is to follow a grammar, by the llguidance library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/tokenizer.h"

namespace moebius {

namespace bridge {
struct MatcherHandle;
}

// Bit t % 32 of word t / 32 allows token t.
using TokenBits = std::vector<std::uint32_t>;

struct Grammar {
  enum class Notation : std::uint8_t { kLark, kRegex };
  Notation notation = Notation::kLark;
  std::string source;
  int subschemas = 0;  // in its schemas, written out: a wide schema is allowed more work
};

// Estimates, from the sizes of llguidance's tables.
struct GrammarMemory {
  std::size_t lexer_bytes = 0;  // which copies share
  std::size_t own_bytes = 0;
};

// One text's place in a grammar. One thread at a time may use it. Its methods throw an Error if the grammar proves too
// costly, and from then on.
//
// The lexer is built as it is used, and is most of the time and memory. Copies share it, and so they take turns.
class GrammarMatcher {
 public:
  GrammarMatcher(const GrammarMatcher& other);
  GrammarMatcher& operator=(const GrammarMatcher&) = delete;
  ~GrammarMatcher();

  // The end tokens are among them if the text may end here.
  [[nodiscard]] TokenBits allowed();
  // `token` must be allowed.
  void accept(TokenId token);
  // Accepts `text` if it may come next, however it would be cut into tokens. If not, nothing changes.
  [[nodiscard]] bool try_text(std::string_view text);

  // Takes a copy of the lexer, for this matcher and its later copies.
  void own_lexer();
  [[nodiscard]] GrammarMemory memory() const;

 private:
  friend class GrammarCompiler;
  GrammarMatcher(bridge::MatcherHandle* handle, std::size_t words) : handle_(handle), words_(words) {}

  bridge::MatcherHandle* handle_;
  std::size_t words_;
};

// Holds the trie of a model's vocabulary. Every method may be called from any thread.
class GrammarCompiler {
 public:
  // `vocabulary` is the model's, with its padding, and has all of `end_tokens`: at least one. No grammar's text matches
  // a special token, unless it is one of `markers`.
  GrammarCompiler(Tokenizer tokenizer, int vocabulary, std::vector<TokenId> end_tokens,
                  std::span<const std::string_view> markers);

  // Throws an Error if the grammar is malformed, unsupported or too costly.
  [[nodiscard]] GrammarMatcher compile(const Grammar& grammar) const;

  [[nodiscard]] const Tokenizer& tokenizer() const;
  [[nodiscard]] int vocabulary() const;
  // What a grammar sees of a token: nothing of a special one.
  [[nodiscard]] std::string_view text_of(TokenId token) const;
  [[nodiscard]] const TokenBits& all_tokens() const;
  [[nodiscard]] const TokenBits& all_but_end_tokens() const;
  [[nodiscard]] bool allows_end(const TokenBits& allowed) const;
  // Whether no token has a quotation mark right after a letter, as with any tokenizer that first splits off words.
  [[nodiscard]] bool parts_words_from_quotes() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

inline void set_allowed(TokenBits& bits, TokenId token, bool allowed) {
  const std::uint32_t bit = 1U << (static_cast<std::uint32_t>(token) % 32);
  bits[token / 32] = allowed ? bits[token / 32] | bit : bits[token / 32] & ~bit;
}

inline bool is_allowed(const TokenBits& bits, TokenId token) {
  return (bits[token / 32] >> (static_cast<std::uint32_t>(token) % 32) & 1U) != 0;
}

}  // namespace moebius
