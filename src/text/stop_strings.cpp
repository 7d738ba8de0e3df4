#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace moebius {

StopStrings::Matcher::Matcher(std::string stop_text) : text(std::move(stop_text)), borders(text.size()) {
  for (std::size_t i = 1; i < text.size(); ++i) {
    borders[i] = advance(borders[i - 1], text[i]);
  }
}

std::size_t StopStrings::Matcher::advance(std::size_t matched_bytes, char byte) const {
  while (matched_bytes > 0 && text[matched_bytes] != byte) {
    matched_bytes = borders[matched_bytes - 1];
  }
  return text[matched_bytes] == byte ? matched_bytes + 1 : 0;
}

StopStrings::StopStrings(std::vector<std::string> stops, bool shown) : matched_bytes_(stops.size()), shown_(shown) {
  std::vector<Matcher> matchers;
  for (std::string& stop : stops) {
    if (stop.empty()) {
      throw Error("a stop string cannot be empty");
    }
    matchers.emplace_back(std::move(stop));
  }
  matchers_ = std::make_shared<const std::vector<Matcher>>(std::move(matchers));
}

std::string StopStrings::push(std::string_view text, bool may_stop) {
  if (stopped() || text.empty()) {
    return {};
  }
  // A match begins with a character's first byte, so cutting before one never splits a character.
  std::size_t begun_bytes = 0;
  for (const char byte : text) {
    held_ += byte;
    begun_bytes = 0;
    for (std::size_t i = 0; i < matched_bytes_.size(); ++i) {
      const Matcher& matcher = (*matchers_)[i];
      std::size_t& matched = matched_bytes_[i];
      matched = matcher.advance(matched, byte);
      if (!may_stop && matched == matcher.text.size()) {
        matched = matcher.borders.back();
      }
      if (matched < matcher.text.size()) {
        begun_bytes = std::max(begun_bytes, matched);
      } else if (matched > met_.size()) {
        met_ = matcher.text;
      }
    }
    if (stopped()) {
      held_.resize(held_.size() - (shown_ ? 0 : met_.size()));
      return finish();
    }
  }
  std::string ready = held_.substr(0, held_.size() - (shown_ ? 0 : begun_bytes));
  held_.erase(0, ready.size());
  return ready;
}

std::string StopStrings::finish() {
  std::ranges::fill(matched_bytes_, 0);
  return std::exchange(held_, {});
}

}  // namespace moebius
