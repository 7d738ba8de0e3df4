// Decodes a reply token by token, with work that does not grow with the reply. Every piece is valid UTF-8: a character
// split over tokens comes whole with its last token, and bytes that are no character come as U+FFFD.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "text/tokenizer.h"

namespace moebius {

class StreamDecoder {
 public:
  // `tokenizer` must outlive the decoder. Special tokens spelled as one of `markers` are always shown.
  explicit StreamDecoder(const Tokenizer& tokenizer, SpecialTokens special = SpecialTokens::kWithout,
                         std::vector<std::string_view> markers = {})
      : tokenizer_(&tokenizer), special_(special), markers_(std::move(markers)) {}

  // What `token` adds to the text, sooner or later: nothing if it is a hidden one.
  [[nodiscard]] std::string_view shown_bytes(TokenId token) const;

  // The text that `token` completes; may be empty.
  [[nodiscard]] std::string push(TokenId token);

  // Ends the reply: U+FFFD if it stopped inside a character, else nothing.
  [[nodiscard]] std::string finish();

 private:
  const Tokenizer* tokenizer_;
  SpecialTokens special_;
  std::vector<std::string_view> markers_;
  std::string unfinished_;  // the first bytes of a character, at most three
};

// Counts the characters that a StreamDecoder would make of the same bytes.
class CharacterCounter {
 public:
  void push(std::string_view bytes);

  // With the one that is not complete yet.
  [[nodiscard]] std::size_t begun() const { return complete_ + (unfinished_.empty() ? 0 : 1); }

 private:
  std::size_t complete_ = 0;
  std::string unfinished_;
};

// Of UTF-8: the bytes that do not continue another.
std::size_t count_characters(std::string_view text);

// `bytes` with U+FFFD for whatever is not UTF-8: how to show one token's bytes in JSON.
std::string to_valid_utf8(std::string_view bytes);

}  // namespace moebius
