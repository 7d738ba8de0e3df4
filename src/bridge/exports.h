// Generated from the Rust sources: do not edit. To renew it, in this folder:
//   ./cargo run --release --package moebius-declare >exports.h
// clang-format off

#pragma once

#include <cstddef>
#include <cstdint>

namespace moebius {
namespace bridge {

struct GrammarsHandle;

struct MatcherHandle;

struct TemplatesHandle;

struct TokenizerHandle;

// An array that the caller owns.
template<typename T>
struct View {
  const T *data;
  size_t size;
};

// Where a call's answer goes. A function that takes one calls `write` once: with its answer if it returns true, else
// with the reason. The caller copies it, so no memory changes hands.
struct Reply {
  void *context;
  void (*write)(void *context, View<uint8_t> bytes);
};

// A call that takes one blocks, and makes its callbacks on the calling thread.
struct Hub {
  View<uint8_t> endpoint;
  View<uint8_t> token;
  // For the user agent; may be empty.
  View<uint8_t> origin;
  View<uint8_t> model;
  // For an answer, and for each further piece of it.
  uint32_t timeout_seconds;
  bool retries;
  void (*warn)(View<uint8_t> message);
};

struct HubDownload {
  View<uint8_t> commit;
  View<uint8_t> name;
  uint64_t size;
  // As for `moebius_hub_has_hash`. If it is empty, only the size is checked.
  View<uint8_t> hash;
  View<uint8_t> lock;
  // Where the bytes collect, and stay for the next try.
  View<uint8_t> partial;
  View<uint8_t> destination;
  void *context;
  // Also asked while waiting.
  bool (*go_on)(void *context, uint64_t done_bytes);
};

extern "C" {

// `spellings` has every token's bytes.
bool moebius_grammars_open(const TokenizerHandle *tokenizer,
                           View<View<uint8_t>> spellings,
                           View<uint32_t> end_tokens,
                           GrammarsHandle **opened,
                           Reply reply);

void moebius_grammars_close(GrammarsHandle *grammars);

// `notation` is "lark" or "regex", and `limits_json` llguidance's `ParserLimits`. Compiles on a thread of its own,
// which has a stack of `stack_bytes`.
bool moebius_matcher_open(const GrammarsHandle *grammars,
                          View<uint8_t> notation,
                          View<uint8_t> source,
                          View<uint8_t> limits_json,
                          size_t stack_bytes,
                          MatcherHandle **opened,
                          Reply reply);

// The copy shares the lexer, under a lock.
MatcherHandle *moebius_matcher_copy(const MatcherHandle *matcher);

void moebius_matcher_own_lexer(MatcherHandle *matcher);

void moebius_matcher_close(MatcherHandle *matcher);

bool moebius_matcher_mask(MatcherHandle *matcher, uint32_t *mask, size_t words, Reply reply);

bool moebius_matcher_accept(MatcherHandle *matcher, uint32_t token, Reply reply);

bool moebius_matcher_try_text(MatcherHandle *matcher, View<uint8_t> text, bool *accepted, Reply reply);

bool moebius_matcher_measure(const MatcherHandle *matcher, size_t *lexer_bytes, size_t *own_bytes, Reply reply);

// Answers with the hub's `sha` for the revision. A refusal's reason begins "HTTP 404 RevisionNotFound", or the like.
bool moebius_hub_commit(const Hub *hub, View<uint8_t> revision, Reply reply);

// Answers with all the commit's files, in the format of huggingface_hub's `trees/COMMIT.json`.
bool moebius_hub_listing(const Hub *hub, View<uint8_t> commit, Reply reply);

// Leaves the true file at the destination. On failure nothing else is there.
bool moebius_hub_download(const Hub *hub, const HubDownload *download, Reply reply);

// `hash` is a SHA-256, or the SHA-1 that git gives a blob, in hexadecimal.
bool moebius_hub_has_hash(View<uint8_t> path, View<uint8_t> hash, bool *matches, Reply reply);

// Takes JSON objects: templates by name, and the values of variables that a render leaves out.
bool moebius_templates_open(View<uint8_t> sources_json,
                            View<uint8_t> defaults_json,
                            TemplatesHandle **opened,
                            Reply reply);

void moebius_templates_close(TemplatesHandle *templates);

// Renders "tool_use" if there is one and the variables have tools, else "default".
bool moebius_templates_render(const TemplatesHandle *templates, View<uint8_t> variables_json, Reply reply);

bool moebius_tokenizer_open(View<uint8_t> json, bool split_special_tokens, TokenizerHandle **opened, Reply reply);

void moebius_tokenizer_close(TokenizerHandle *tokenizer);

// Answers with an array of token ids.
bool moebius_tokenizer_encode(const TokenizerHandle *handle, View<uint8_t> text, bool special, Reply reply);

// Answers with an array of `size_t`: the character at which each token of the encoded text starts.
bool moebius_tokenizer_locate(const TokenizerHandle *handle, View<uint8_t> text, bool special, Reply reply);

bool moebius_tokenizer_decode(const TokenizerHandle *handle, View<uint32_t> ids, bool special, Reply reply);

bool moebius_tokenizer_piece(const TokenizerHandle *handle, uint32_t id, Reply reply);

// Answers with an array of token ids, which is empty if the vocabulary lacks the piece.
bool moebius_tokenizer_find(const TokenizerHandle *handle, View<uint8_t> piece, Reply reply);

// Visits the whole vocabulary, in no order.
bool moebius_tokenizer_visit(const TokenizerHandle *handle, void *context, void (*visit)(void *context,
                                                                                         uint32_t token,
                                                                                         View<uint8_t> bytes,
                                                                                         bool special), Reply reply);

}  // extern "C"

}  // namespace bridge
}  // namespace moebius
