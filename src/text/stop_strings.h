// Finds stop strings in a reply that arrives in pieces. It holds back only text that may yet become a stop string, so
// no part of one is ever sent and nothing else is delayed.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

// Copies are cheap: they share the strings.
class StopStrings {
 public:
  // Throws Error if one is empty. With none, text passes straight through. If `shown`, the stop string that ends the
  // reply is part of it, and so nothing is held back.
  explicit StopStrings(std::vector<std::string> stops = {}, bool shown = false);

  // Takes the next piece and returns the text that can be sent now; both are valid UTF-8. The stop string that is
  // complete first ends the reply (of several at once, the longest), and nothing is returned from then on. Unless
  // `may_stop`, one that this piece completes is text like any other.
  [[nodiscard]] std::string push(std::string_view text, bool may_stop = true);

  // Ends a reply that met no stop string: returns what was held back.
  [[nodiscard]] std::string finish();

  [[nodiscard]] bool stopped() const { return !met_.empty(); }
  // The one that ended the reply.
  [[nodiscard]] const std::string& met() const { return met_; }

 private:
  // Knuth-Morris-Pratt, so that a long stop string costs no more for each byte of the reply than a short one.
  struct Matcher {
    explicit Matcher(std::string stop_text);
    // How many bytes match after `byte`, if `matched_bytes` did before it.
    [[nodiscard]] std::size_t advance(std::size_t matched_bytes, char byte) const;

    std::string text;
    std::vector<std::size_t> borders;  // [i]: the longest proper prefix of text[0..i] that also ends it
  };

  std::shared_ptr<const std::vector<Matcher>> matchers_;
  std::vector<std::size_t> matched_bytes_;  // of each
  std::string held_;
  std::string met_;
  bool shown_;
};

}  // namespace moebius
