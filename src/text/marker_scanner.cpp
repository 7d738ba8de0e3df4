#include "text/marker_scanner.h"

#include <utility>

namespace moebius {

std::vector<std::string_view> tags_in(std::initializer_list<std::string_view> parts) {
  std::vector<std::string_view> tags;
  for (const std::string_view part : parts) {
    for (std::size_t at = part.find('<'); at != std::string_view::npos; at = part.find('<', at + 1)) {
      if (const std::size_t end = part.find('>', at); end != std::string_view::npos) {
        tags.push_back(part.substr(at, end + 1 - at));
      }
    }
  }
  return tags;
}

MarkerScanner::MarkerScanner(std::vector<std::string_view> markers, std::string_view padding)
    : markers_(std::move(markers)), padding_(padding) {
  std::erase(markers_, "");
}

std::string_view MarkerScanner::push(char byte, std::string& text) {
  for (const std::string_view marker : markers_) {
    if (marker.starts_with(begun_) && marker[begun_.size()] == byte) {
      begun_ += byte;
      return begun_.size() == marker.size() ? marker : std::string_view();
    }
  }
  if (!begun_.empty()) {
    text += take();
    return push(byte, text);
  }
  held_padding_ += byte;
  if (padding_.find(byte) == std::string_view::npos) {
    text += take();
  }
  return {};
}

std::string MarkerScanner::take() { return std::exchange(held_padding_, {}) + std::exchange(begun_, {}); }

std::vector<std::string_view> MarkerScanner::remainders() const {
  std::vector<std::string_view> remainders;
  for (const std::string_view marker : markers_) {
    if (!begun_.empty() && marker.starts_with(begun_)) {
      remainders.push_back(marker.substr(begun_.size()));
    }
  }
  return remainders;
}

}  // namespace moebius
