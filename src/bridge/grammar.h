// The C interface of grammar.rs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bridge/tokenizer.h"

namespace moebius::bridge {

struct Spellings {
  const Bytes* data;
  std::size_t size;
};

struct GrammarsHandle;
struct MatcherHandle;

extern "C" {

// `spellings` has every token's bytes.
bool moebius_grammars_open(const TokenizerHandle* tokenizer, Spellings spellings, Tokens end_tokens,
                           GrammarsHandle** opened, Reply reply);
void moebius_grammars_close(GrammarsHandle* grammars);
// `notation` is "lark" or "regex", and `limits_json` llguidance's ParserLimits. Compiles on a thread of its own, which
// has a stack of `stack_bytes`.
bool moebius_matcher_open(const GrammarsHandle* grammars, Bytes notation, Bytes source, Bytes limits_json,
                          std::size_t stack_bytes, MatcherHandle** opened, Reply reply);
// The copy shares the lexer, under a lock.
MatcherHandle* moebius_matcher_copy(const MatcherHandle* matcher);
void moebius_matcher_own_lexer(MatcherHandle* matcher);
void moebius_matcher_close(MatcherHandle* matcher);
bool moebius_matcher_mask(MatcherHandle* matcher, std::uint32_t* mask, std::size_t words, Reply reply);
bool moebius_matcher_accept(MatcherHandle* matcher, TokenId token, Reply reply);
bool moebius_matcher_try_text(MatcherHandle* matcher, Bytes text, bool* accepted, Reply reply);
bool moebius_matcher_measure(const MatcherHandle* matcher, std::size_t* lexer_bytes, std::size_t* own_bytes,
                             Reply reply);

}  // extern "C"

}  // namespace moebius::bridge
