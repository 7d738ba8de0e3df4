#include "text/stream_decoder.h"

#include <simdutf.h>

#include <algorithm>
#include <array>
#include <cstddef>

namespace moebius {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

std::size_t valid_bytes(std::string_view bytes) {
  return simdutf::validate_utf8_with_errors(bytes.data(), bytes.size()).count;
}

// Whether more bytes could make a character of `start`, which is none yet. The range of every byte that may follow
// has 0x80 or 0xBF at one end.
bool can_be_completed(std::string_view start) {
  return std::ranges::any_of(std::array{'\x80', '\xBF'}, [&](char filler) {
    std::array character{filler, filler, filler, filler};
    start.copy(character.data(), character.size());
    return valid_bytes({character.data(), character.size()}) > 0;
  });
}

// Returns `bytes` as text, and leaves in it only a last character that more bytes could complete. As in Python and
// Rust, one U+FFFD stands for all the bytes of a character that breaks off.
std::string take_text(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (true) {
    const std::size_t valid = valid_bytes(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    std::size_t begun = 0;
    while (begun < rest.size() && can_be_completed(rest.substr(0, begun + 1))) {
      ++begun;
    }
    if (begun == rest.size()) {
      break;
    }
    text += kReplacement;
    rest.remove_prefix(std::max<std::size_t>(begun, 1));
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
