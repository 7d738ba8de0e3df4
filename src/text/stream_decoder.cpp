#include "text/stream_decoder.h"

#include <algorithm>
#include <cstddef>

namespace moebius {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  std::size_t needed_bytes;  // 0 if the first byte starts none
  std::size_t valid_bytes;   // at least 1
};

// Measures the character that starts `bytes`, by the Unicode standard's table of well-formed UTF-8.
Character measure(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) {
    return {1, 1};
  }
  if (lead < 0xC2 || lead > 0xF4) {
    return {0, 1};
  }
  Character character{lead < 0xE0 ? 2U : (lead < 0xF0 ? 3U : 4U), 1};
  // The second byte's range rules out overlong forms, surrogates and anything above U+10FFFF.
  int lowest = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  int highest = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  for (const char next : bytes.substr(1, character.needed_bytes - 1)) {
    if (static_cast<unsigned char>(next) < lowest || static_cast<unsigned char>(next) > highest) {
      break;
    }
    ++character.valid_bytes;
    lowest = 0x80;
    highest = 0xBF;
  }
  return character;
}

// Returns `bytes` as text, and leaves in it only a last character that more bytes could complete.
std::string take_text(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Character character = measure(rest);
    if (character.valid_bytes < character.needed_bytes && character.valid_bytes == rest.size()) {
      break;
    }
    text += character.valid_bytes == character.needed_bytes ? rest.substr(0, character.valid_bytes) : kReplacement;
    rest.remove_prefix(character.valid_bytes);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

}  // namespace

std::string_view StreamDecoder::shown_bytes(TokenId token) const {
  const std::string_view bytes = tokenizer_->token_bytes(token);
  const bool hidden = special_ == SpecialTokens::kWithout && tokenizer_->is_special(token) &&
                      std::ranges::find(markers_, bytes) == markers_.end();
  return hidden ? std::string_view() : bytes;
}

std::string StreamDecoder::push(TokenId token) {
  unfinished_ += shown_bytes(token);
  return take_text(unfinished_);
}

std::string StreamDecoder::finish() {
  std::string text = to_valid_utf8(unfinished_);
  unfinished_.clear();
  return text;
}

void CharacterCounter::push(std::string_view bytes) {
  unfinished_ += bytes;
  complete_ += count_characters(take_text(unfinished_));
}

std::size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

std::string to_valid_utf8(std::string_view bytes) {
  std::string rest(bytes);
  std::string text = take_text(rest);
  if (!rest.empty()) {
    text += kReplacement;
  }
  return text;
}

}  // namespace moebius
