#include "text/trailing_calls.h"

#include <utility>
#include <vector>

namespace moebius {

void TrailingCalls::push(std::string_view text, std::string& passed) {
  for (const char& byte : text) {
    std::string other;
    std::vector<ToolCallPart> calls;
    parser_.push({&byte, 1}, other, calls);
    if (other.empty()) {
      held_ += byte;
      found_ = found_ || !calls.empty();
    } else if (held_.empty()) {
      passed += byte;
    } else {
      passed += take();
      push({&byte, 1}, passed);  // it may begin a marker
    }
  }
}

std::string TrailingCalls::take() {
  parser_ = ToolCallParser(*format_, false);
  found_ = false;
  return std::exchange(held_, {});
}

}  // namespace moebius
