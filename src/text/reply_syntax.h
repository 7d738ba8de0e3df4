// How a model marks its reasoning and its tool calls.
#pragma once

#include <string_view>
#include <vector>

#include "text/chat_template.h"
#include "text/tool_format.h"

namespace moebius {

inline constexpr std::string_view kReasoningOpen = "<think>";
inline constexpr std::string_view kReasoningClose = "</think>";

struct ReplySyntax {
  bool reasons = false;
  const ToolFormat* tools = nullptr;  // null if the model has no format that we know

  // Some of these are special tokens, which a parser must see all the same.
  [[nodiscard]] std::vector<std::string_view> markers() const;
};

ReplySyntax recognise_syntax(const ChatTemplate& chat_template);

// Both take the names that vLLM and SGLang use, and throw an Error that lists them.
void check_reasoning_parser(std::string_view name);
const ToolFormat& tool_format_named(std::string_view name);

}  // namespace moebius
