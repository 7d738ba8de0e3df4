// Says which tokens a reply may have next.
#pragma once

#include <memory>

#include "text/grammar.h"

namespace moebius {

// One thread at a time may use it. Its methods throw as GrammarMatcher's do.
class ReplyGuide {
 public:
  virtual ~ReplyGuide() = default;

  // For another reply, if this one has accepted nothing. They share a lexer, as the copies of a matcher do.
  [[nodiscard]] virtual std::unique_ptr<ReplyGuide> copy() const = 0;
  virtual void own_lexer() {}

  // How many of the next tokens may be any at all, so that nobody need wait for allowed().
  [[nodiscard]] virtual int free_tokens() const { return 0; }
  // Whether accepting `token` would be quick, and would leave as many.
  [[nodiscard]] virtual bool stays_free(TokenId /*token*/) const { return false; }
  [[nodiscard]] virtual TokenBits allowed() = 0;
  // `token` must be a free one or one that allowed() has just given, and must not end the reply.
  virtual void accept(TokenId token) = 0;

  [[nodiscard]] virtual GrammarMemory memory() const { return {}; }
};

}  // namespace moebius
