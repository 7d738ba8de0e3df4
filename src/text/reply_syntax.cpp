#include "text/reply_syntax.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <string>

#include "base/error.h"

namespace moebius {
namespace {

template <typename Format>
const Format* format_shown_by(const ChatTemplate& chat_template, std::span<const Format> formats) {
  const auto found = std::ranges::find_if(formats, [&](const Format& format) {
    return std::ranges::all_of(format.signs, [&](std::string_view sign) { return chat_template.mentions(sign); });
  });
  return found == formats.end() ? nullptr : &*found;
}

template <typename Format>
const Format& format_named(std::string_view name, const Tokenizer* tokenizer, std::span<const Format> formats,
                           std::string_view kind) {
  const Format* found = nullptr;
  std::set<std::string_view> names;
  for (const Format& format : formats) {
    if (!name.empty() && std::ranges::find(format.names, name) != format.names.end()) {
      if (tokenizer != nullptr && tokenizer->token_for(format.open)) {
        return format;
      }
      found = &format;
    }
    names.insert(format.names.begin(), format.names.end());
  }
  if (found != nullptr) {
    return *found;
  }
  names.erase("");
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
  if (reasoning != nullptr) {
    std::ranges::copy(reasoning->markers(), std::back_inserter(markers));
  }
  return markers;
}

ReplySyntax recognise_syntax(const ChatTemplate& chat_template) {
  return {format_shown_by(chat_template, reasoning_formats()), format_shown_by(chat_template, tool_formats())};
}

const ReasoningFormat& reasoning_format_named(std::string_view name, const Tokenizer* tokenizer) {
  return format_named(name, tokenizer, reasoning_formats(), "reasoning parser");
}

const ToolFormat& tool_format_named(std::string_view name, const Tokenizer* tokenizer) {
  return format_named(name, tokenizer, tool_formats(), "tool call parser");
}

}  // namespace moebius
