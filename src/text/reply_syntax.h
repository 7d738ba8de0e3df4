// How a model marks its reasoning and its tool calls.
#pragma once

#include <string_view>
#include <vector>

#include "text/chat_template.h"
#include "text/reasoning_format.h"
#include "text/tokenizer.h"
#include "text/tool_format.h"

namespace moebius {

// Each is null if the model has no format that we know.
struct ReplySyntax {
  const ReasoningFormat* reasoning = nullptr;
  const ToolFormat* tools = nullptr;

  // Some of these are special tokens, which a parser must see all the same.
  [[nodiscard]] std::vector<std::string_view> markers() const;
};

ReplySyntax recognise_syntax(const ChatTemplate& chat_template);

// Both take the names that vLLM and SGLang use, and throw an Error that lists them. Where formats share a name, it
// means the first whose opening marker is one of the tokenizer's tokens, or else the last.
const ReasoningFormat& reasoning_format_named(std::string_view name, const Tokenizer* tokenizer = nullptr);
const ToolFormat& tool_format_named(std::string_view name, const Tokenizer* tokenizer = nullptr);

}  // namespace moebius
