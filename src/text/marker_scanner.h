// Finds markers such as "</think>" in text that arrives a byte at a time. It holds back only what may become a marker,
// and the padding before that.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

inline constexpr std::string_view kWhitespace = " \t\r\n";

inline bool is_whitespace(char byte) { return kWhitespace.find(byte) != std::string_view::npos; }

inline std::string_view trim(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kWhitespace);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(kWhitespace) + 1 - first);
}

// Each "<...>" in `parts`.
std::vector<std::string_view> tags_in(std::initializer_list<std::string_view> parts);

class MarkerScanner {
 public:
  // A marker's first byte must occur nowhere else in any of them. Empty ones are left out. `padding` is a set of bytes.
  MarkerScanner(std::vector<std::string_view> markers, std::string_view padding);

  // Appends to `text` what has proved to be neither. Returns the marker that `byte` completes, if any: take() it then.
  [[nodiscard]] std::string_view push(char byte, std::string& text);

  // Gives up what is held back.
  std::string take();

  // What each marker that has begun still lacks.
  [[nodiscard]] std::vector<std::string_view> remainders() const;

 private:
  std::vector<std::string_view> markers_;
  std::string_view padding_;
  std::string held_padding_;
  std::string begun_;
};

}  // namespace moebius
