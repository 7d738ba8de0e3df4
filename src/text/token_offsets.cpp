#include "text/token_offsets.h"

#include <algorithm>
#include <string>

#include "text/stream_decoder.h"

namespace moebius {
namespace {

bool is_fallback_byte(const Tokenizer& tokenizer, TokenId token) {
  return tokenizer.token_bytes(token).size() == 1 && tokenizer.piece(token).starts_with("<0x");
}

// SentencePiece decodes a run of byte tokens as a whole: unless all of it is UTF-8, each gives one U+FFFD.
std::vector<std::string_view> decoded_bytes(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  std::vector<std::string_view> parts;
  std::string run;
  std::size_t run_start = 0;
  const auto end_run = [&] {
    if (to_valid_utf8(run) != run) {
      for (std::size_t i = run_start; i < parts.size(); ++i) {
        parts[i] = parts[i].empty() ? "" : "\uFFFD";
      }
    }
    run.clear();
    run_start = parts.size() + 1;
  };
  for (const TokenId token : tokens) {
    const std::string_view bytes = tokenizer.token_bytes(token);
    if (bytes.empty() || is_fallback_byte(tokenizer, token)) {
      run += bytes;
    } else {
      end_run();
    }
    parts.push_back(bytes);
  }
  end_run();
  return parts;
}

std::vector<std::size_t> offsets_in_decoded(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                                            std::string_view text) {
  std::vector<std::size_t> offsets;
  CharacterCounter counter;
  for (const std::string_view bytes : decoded_bytes(tokenizer, tokens)) {
    offsets.push_back(counter.begun());
    counter.push(bytes);
  }
  // A decoder may drop the space that opens a text.
  const std::size_t dropped = counter.begun() - std::min(counter.begun(), count_characters(text));
  for (std::size_t& offset : offsets) {
    offset -= std::min(offset, dropped);
  }
  return offsets;
}

std::vector<std::size_t> offsets_in_encoded(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                                            std::string_view text) {
  std::vector<std::size_t> offsets = tokenizer.locate(text, SpecialTokens::kWith);
  if (offsets.size() != tokens.size()) {
    offsets = tokenizer.locate(text, SpecialTokens::kWithout);
  }
  offsets.resize(tokens.size());  // a tokenizer with dropout cuts a text differently each time
  std::size_t reached = 0;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::string_view bytes = tokenizer.token_bytes(tokens[i]);
    const bool is_within_character = !bytes.empty() && count_characters(bytes.substr(0, 1)) == 0;
    // A normalizer may turn one character into several, which all come from the same place.
    reached = std::max(reached, offsets[i] + (is_within_character ? 1 : 0));
    offsets[i] = reached;
  }
  return offsets;
}

}  // namespace

std::vector<std::size_t> token_offsets(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                                       std::string_view text) {
  return tokenizer.decode(tokens, SpecialTokens::kWith) == text ? offsets_in_decoded(tokenizer, tokens, text)
                                                                : offsets_in_encoded(tokenizer, tokens, text);
}

}  // namespace moebius
