#include "text/arguments_guide.h"

#include <format>
#include <string>
#include <utility>
#include <vector>

namespace moebius {
namespace {

// Any text, in which an object follows each `key` that ToolCallParser takes to lead them. It spells JSON out because
// %json refuses some of it, such as "\/", and a reply that is valid by itself must not change.
constexpr std::string_view kArgumentsGrammar = R"lark(
start: (key GAP? object)* TEXT
TEXT: /(?s:.*)/
object: "{" GAP? (member ("," GAP? member)*)? "}"
member: STRING GAP? ":" GAP? value
array: "[" GAP? (value ("," GAP? value)*)? "]"
value: (object | array | STRING | NUMBER | "true" | "false" | "null") GAP?
STRING: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
GAP: /[ \t\r\n]{1,128}/
)lark";

// A regular expression. The parser ignores whitespace within a tag.
std::string arguments_key(const ToolFormat& format) {
  if (format.body == CallBody::kJsonCall) {
    return R"re("(arguments|parameters)"[ \t\r\n]*:)re";
  }
  std::string key;
  for (const char byte : trim(format.call.middle)) {
    const auto code = static_cast<unsigned char>(byte);
    key += key.empty() || (code & 0xC0U) == 0x80U ? "" : R"([ \t\r\n]*)";
    key += code < 0x80U ? std::format("\\x{:02X}", code) : std::string(1, byte);
  }
  return key;
}

// As far as the engine plans ahead of the last token that a guide has seen.
constexpr int kTokensBeforeArguments = 3;

}  // namespace

ArgumentsGuide::ArgumentsGuide(const GrammarCompiler& compiler, const ToolFormat& format,
                               const ReasoningFormat* reasoning, ReasoningPhase start)
    : compiler_(&compiler), format_(&format), calls_(format, false) {
  if (format.in_header && start != ReasoningPhase::kAnswer && reasoning->header) {
    messages_.emplace(reasoning, start, &format);
    recipient_ = trim(reasoning->header->recipient);
  }
}

// If no token runs from a word into a quotation mark, the marker, the name and the key take more tokens than that.
int ArgumentsGuide::free_tokens() const {
  const bool names_call = messages_ && messages_->header().find(recipient_) != std::string_view::npos;
  return !matcher_ && !names_call && compiler_->parts_words_from_quotes() ? kTokensBeforeArguments : 0;
}

bool ArgumentsGuide::stays_free(TokenId token) const {
  return free_tokens() > 0 && !(messages_ && messages_->in_header()) && !opens_call(compiler_->text_of(token));
}

TokenBits ArgumentsGuide::allowed() {
  if (messages_ && !matcher_) {
    return compiler_->all_tokens();  // a header's end is a token of its own
  }
  TokenBits allowed = matcher_ ? matcher_->allowed() : GrammarMatcher(fresh_matcher()).allowed();
  if (!compiler_->allows_end(allowed)) {
    return allowed;  // it is within the arguments
  }
  for (TokenId token = 0; token < compiler_->vocabulary(); ++token) {
    if (!is_allowed(allowed, token)) {
      const std::string_view text = compiler_->text_of(token);
      set_allowed(allowed, token, text.empty() || (!matcher_ && !opens_call(text)));
    }
  }
  return allowed;
}

void ArgumentsGuide::accept(TokenId token) {
  std::string text(compiler_->text_of(token));
  std::string other;
  if (messages_) {
    messages_->push(std::exchange(text, {}), other, text);
  }
  std::vector<ToolCallPart> parts;
  calls_.push(text, other, parts);
  if (calls_.in_text()) {
    matcher_.reset();
  } else if (!text.empty()) {
    if (!matcher_) {
      matcher_.emplace(fresh_matcher());
    }
    // A token that was let through ahead may be no UTF-8, which the grammar cannot read. It begins again after that.
    if (!matcher_->try_text(text)) {
      matcher_.emplace(fresh_matcher());
    }
  }
}

const GrammarMatcher& ArgumentsGuide::fresh_matcher() {
  if (!fresh_) {
    const std::string key = "key[lazy]: /(?s:.*)" + arguments_key(*format_) + "/\n";
    fresh_.emplace(compiler_->compile({.source = std::string(kArgumentsGrammar) + key}));
  }
  return *fresh_;
}

bool ArgumentsGuide::opens_call(std::string_view text) const {
  ToolCallParser trial = calls_;
  std::string other;
  std::vector<ToolCallPart> parts;
  trial.push(text, other, parts);
  return !parts.empty() || !trial.in_text();
}

}  // namespace moebius
