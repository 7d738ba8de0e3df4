// Finds the tool calls that a text ends with. Models sometimes go from reasoning straight to their calls and never
// close it; but they also draft calls there. So a call is held back until other text shows it to be a draft.
#pragma once

#include <string>
#include <string_view>

#include "text/tool_call_parser.h"

namespace moebius {

class TrailingCalls {
 public:
  explicit TrailingCalls(const ToolFormat& format) : format_(&format), parser_(format, false) {}

  // Appends to `passed` what has proved to be no part of them.
  void push(std::string_view text, std::string& passed);
  // Gives up what is held back.
  std::string take();

  // With the whitespace before it.
  [[nodiscard]] std::string_view held() const { return held_; }
  // Whether that names a function.
  [[nodiscard]] bool found() const { return found_; }
  [[nodiscard]] bool in_call() const { return parser_.in_call(); }

 private:
  const ToolFormat* format_;
  ToolCallParser parser_;
  std::string held_;
  bool found_ = false;
};

}  // namespace moebius
