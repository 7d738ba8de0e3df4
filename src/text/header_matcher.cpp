#include "text/header_matcher.h"

#include <format>
#include <string>

#include "base/error.h"
#include "text/parameter_value.h"

namespace moebius {
namespace {

// Stands in the grammar for the prompt, which has the first header's start.
constexpr std::string_view kFirstHeader = "^";

std::string header_literal(std::string_view text, std::string_view more = "") {
  std::string literal = "\"";
  append_in_json_string(literal, std::string(text).append(more));
  return literal + "\"";
}

// As one terminal, because the lexer copes with far more tools than the parser.
std::string header_grammar(const ReasoningFormat& format, const Constraint& constraint) {
  const MessageHeader& header = *format.header;
  const auto channel = [&](std::string_view name) { return header_literal(format.open, name); };
  const bool names_calls = constraint.calls != nullptr && constraint.calls->in_header && !constraint.tools.empty();

  std::string kinds;
  if (!names_calls || !constraint.needs_calls) {
    kinds = std::format("{} TYPE?", channel(header.answer_channel));
  }
  // Otherwise only the first message may be reasoning: a model that is refused its answer would reason for ever.
  if (constraint.trigger != nullptr) {
    kinds += std::format(" | {} | {}", channel(header.calls_channel), channel(header.reasoning_channel));
  }
  std::string recipient;
  if (names_calls) {
    kinds += std::format("{1}({0} RECIPIENT | RECIPIENT {0}) TYPE?", channel(header.calls_channel),
                         kinds.empty() ? "" : " | ");
    for (const std::string& name : constraint.tools) {
      recipient += (recipient.empty() ? "" : " | ") + header_literal(name);
    }
    recipient = std::format("RECIPIENT: {} ({})\n", header_literal(header.recipient, header.functions), recipient);
  }
  return std::format("start: HEADER\nHEADER: ({0} {1} | ({0} | {2}? {3}) ({4})) {5}\nTYPE: \" \"? {6} | \" json\"\n{7}",
                     header_literal(kFirstHeader), channel(header.reasoning_channel), header_literal(format.close),
                     header_literal(header.start), kinds, header_literal(header.end),
                     header_literal(header.type, "json"), recipient);
}

}  // namespace

HeaderMatcher::HeaderMatcher(const GrammarCompiler& compiler, const ReasoningFormat& format,
                             const Constraint& constraint)
    : fresh_(compiler.compile({.source = header_grammar(format, constraint)})) {
  begin(kFirstHeader);
}

void HeaderMatcher::begin(std::string_view written) {
  if (!matcher_.emplace(fresh_).try_text(written)) {
    throw Error("one token runs from the end of a message into what is no header");
  }
}

}  // namespace moebius
