// Writes the grammars of answers and tool calls, in llguidance's dialect of Lark.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "frontend/grammar/grammar_cost.h"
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
  GrammarCost* cost;  // that has the tools' schemas, and gets whatever else their grammar takes
  ToolTypes*
      types;  // that has the tools if the format tags arguments, and gets what the parser must know of the grammar
};

std::string lark_literal(std::string_view text);
// A schema's `pattern`, between slashes.
std::string lark_pattern(std::string_view pattern);
std::string json_rule(const Schema& schema);
// Throws an ApiError if the parser would not read `word` back as the element's name or key.
void require_spellable(const CallElement& element, std::string_view word);

Constraint json_answer(const Schema& schema);
Constraint one_of(std::span<const std::string> choices);

// The answer is calls; or, given a schema, either calls or that.
Constraint tool_calls(const ToolUse& use, const std::optional<Schema>& otherwise = {});
// The answer is free, but once it begins a call it must make good ones.
Constraint tool_calls_if_any(const ToolUse& use);
// The answer is free, but no header may name a call. No token of such a call is its own, so a ban cannot prevent it.
Constraint no_calls_in_headers(const ToolFormat& format);

}  // namespace moebius
