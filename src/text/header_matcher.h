// Holds the headers of a reply's messages to those that can lead to an answer of the form that was asked for.
#pragma once

#include <optional>
#include <string_view>

#include "text/constraint.h"
#include "text/grammar.h"
#include "text/reasoning_format.h"

namespace moebius {

// It begins in the reply's first header. Its methods throw as GrammarMatcher's do.
class HeaderMatcher {
 public:
  // `format` must have headers.
  HeaderMatcher(const GrammarCompiler& compiler, const ReasoningFormat& format, const Constraint& constraint);

  // Begins another header, of which `written` has come.
  void begin(std::string_view written);
  [[nodiscard]] TokenBits allowed() { return matcher_->allowed(); }
  void accept(TokenId token) { matcher_->accept(token); }

 private:
  GrammarMatcher fresh_;
  std::optional<GrammarMatcher> matcher_;
};

}  // namespace moebius
