// Whether a request's masks have been quick enough for its rows to be planned ahead of them.
#pragma once

#include <algorithm>

namespace moebius {

class MaskRecord {
 public:
  [[nodiscard]] bool trusts(int row) const { return row >= first_trusted_row_; }

  // Each slow mask doubles the rows for which a request is not trusted, and each quick one takes one off.
  void note(bool was_slow, int row) {
    wary_rows_ = was_slow ? std::min(2 * (wary_rows_ + 1), kMostWaryRows) : std::max(wary_rows_ - 1, 0);
    first_trusted_row_ = was_slow ? row + wary_rows_ : first_trusted_row_;
  }

 private:
  static constexpr int kMostWaryRows = 256;

  int wary_rows_ = 0;
  int first_trusted_row_ = 0;
};

}  // namespace moebius
