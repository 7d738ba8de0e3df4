#include "text/reply_syntax.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>

#include "base/error.h"

namespace moebius {
namespace {

// Elsewhere these differ in whether the reply begins inside its reasoning. Here the prompt tells.
constexpr auto kReasoningParsers = std::to_array<std::string_view>(
    {"qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3", "glm45", "minimax_m2",
     "minimax", "kimi_k2", "hy_v3", "hunyuan", "mimo"});

[[noreturn]] void refuse_parser(const auto& names, std::string_view name, std::string_view kind) {
  std::string message = "there is no " + std::string(kind) + " '" + std::string(name) + "'; choose from:";
  for (const std::string_view known : names) {
    message.append(" ").append(known);
  }
  throw Error(message);
}

}  // namespace

std::vector<std::string_view> ReplySyntax::markers() const {
  std::vector<std::string_view> markers;
  if (tools != nullptr) {
    markers = tools->markers();
  }
  if (reasons) {
    markers.insert(markers.end(), {kReasoningOpen, kReasoningClose});
  }
  return markers;
}

ReplySyntax recognise_syntax(const ChatTemplate& chat_template) {
  ReplySyntax syntax{.reasons = chat_template.mentions(kReasoningOpen) || chat_template.mentions(kReasoningClose)};
  for (const ToolFormat& format : tool_formats()) {
    if (std::ranges::all_of(format.signs, [&](std::string_view sign) { return chat_template.mentions(sign); })) {
      syntax.tools = &format;
      break;
    }
  }
  return syntax;
}

void check_reasoning_parser(std::string_view name) {
  if (std::ranges::find(kReasoningParsers, name) == kReasoningParsers.end()) {
    refuse_parser(kReasoningParsers, name, "reasoning parser");
  }
}

const ToolFormat& tool_format_named(std::string_view name) {
  std::set<std::string_view> names;
  for (const ToolFormat& format : tool_formats()) {
    if (!name.empty() && std::ranges::find(format.names, name) != format.names.end()) {
      return format;
    }
    names.insert(format.names.begin(), format.names.end());
  }
  names.erase("");
  refuse_parser(names, name, "tool call parser");
}

}  // namespace moebius
