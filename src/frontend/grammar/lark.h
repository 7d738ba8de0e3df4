// Writes the grammars of answers and tool calls, in llguidance's dialect of Lark.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/guide.h"

namespace moebius {

struct Schema {
  std::string json;                       // an object, with no whitespace around it
  bool lenient = false;                   // leave out the keywords that cannot be enforced, rather than refuse them
  std::optional<std::string> whitespace;  // a regular expression for what may part JSON's tokens; empty for nothing
};

struct Tool {
  std::string name;
  Schema parameters;
};

struct ToolUse {
  const ToolFormat* format;
  std::span<const Tool> tools;
  bool only_one;
};

Constraint json_answer(const Schema& schema);
Constraint one_of(std::span<const std::string> choices);

// The answer is calls; or, given a schema, either calls or that.
Constraint tool_calls(const ToolUse& use, const std::optional<Schema>& otherwise = {});
// The answer is free, but once it begins a call it must make good ones.
Constraint tool_calls_if_any(const ToolUse& use);

}  // namespace moebius
