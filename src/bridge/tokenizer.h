// The C interface of tokenizer.rs.
#pragma once

#include <cstdint>

#include "bridge/bridge.h"

namespace moebius::bridge {

struct TokenizerHandle;
using TokenVisitor = void (*)(void* context, std::uint32_t token, Bytes bytes, bool special);

extern "C" {

bool moebius_tokenizer_open(Bytes json, bool split_special_tokens, TokenizerHandle** opened, Reply reply);
void moebius_tokenizer_close(TokenizerHandle* tokenizer);
// Answers with an array of TokenId.
bool moebius_tokenizer_encode(const TokenizerHandle* tokenizer, Bytes text, bool special, Reply reply);
// Answers with an array of std::size_t: the character at which each of those tokens starts.
bool moebius_tokenizer_locate(const TokenizerHandle* tokenizer, Bytes text, bool special, Reply reply);
bool moebius_tokenizer_decode(const TokenizerHandle* tokenizer, Tokens tokens, bool special, Reply reply);
bool moebius_tokenizer_piece(const TokenizerHandle* tokenizer, TokenId token, Reply reply);
// Answers with an array of TokenId, which is empty if the vocabulary lacks the piece.
bool moebius_tokenizer_find(const TokenizerHandle* tokenizer, Bytes piece, Reply reply);
// Visits the whole vocabulary, in no order.
bool moebius_tokenizer_visit(const TokenizerHandle* tokenizer, void* context, TokenVisitor visit, Reply reply);

}  // extern "C"

}  // namespace moebius::bridge
