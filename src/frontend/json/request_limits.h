// The most that one request may ask for. Each is well above what clients send. docs/api.md and
// docs/structured-output.md state them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moebius {

inline constexpr int kMaxSamples = 1024;          // `n`
inline constexpr std::size_t kMaxChoices = 4096;  // prompts times `n`
// Each choice holds a copy of its prompt.
inline constexpr std::size_t kMaxPromptTokensInAll = std::size_t{1} << 24U;
// Prompt tokens that are echoed with logprobs, times the entries that each gets.
inline constexpr std::size_t kMaxPromptLogprobs = std::size_t{1} << 22U;
// What all the choices may generate, times 1 + their top logprobs, unless they are streamed. The reply is held until it
// is whole, at some 250 bytes a token.
inline constexpr std::size_t kMaxHeldTokens = std::size_t{1} << 22U;
// Rows of all the choices times layers times experts a token. Each takes over five bytes of the reply.
inline constexpr std::size_t kMaxRoutedExperts = std::size_t{1} << 27U;
// The tokens that top-k, top-p and min-p kept, for all the choices' samples, if they are asked for. These limits apply
// while a request runs. Once all requests together are past theirs, those that keep more than is usual fail.
inline constexpr std::int64_t kMaxKeptTokens = std::int64_t{1} << 25U;
inline constexpr std::int64_t kMaxKeptTokensOfServer = std::int64_t{1} << 29U;
inline constexpr std::int64_t kUsualKeptTokens = 256;  // for each sample
// Above the context length, because clients count a text's tokens to learn how much of it to cut.
inline constexpr std::size_t kMaxTokenizedTokens = std::size_t{1} << 20U;

// Each choice holds these too, and looks at them for every token.
inline constexpr std::size_t kMaxStopStrings = 256;
inline constexpr std::size_t kMaxStopBytes = 16U << 10U;  // of all the strings together
inline constexpr std::size_t kMaxStopTokens = 1024;
inline constexpr std::size_t kMaxLogitBiases = 4096;
inline constexpr std::size_t kMaxBadWords = 1024;
inline constexpr std::size_t kMaxBadWordBytes = 16U << 10U;  // of all the words together

inline constexpr std::size_t kMaxNameBytes = 256;  // a `rid`, a salt, a weight version, or a tool's name outside chats

inline constexpr std::size_t kMaxMessages = 16384;                // and as many parts, calls or documents
inline constexpr std::size_t kMaxConversationBytes = 64U << 20U;  // of a response's input, with what it continues
inline constexpr std::size_t kMaxTools = 1024;
inline constexpr std::size_t kMaxSchemaBytes = 1U << 20U;    // a schema, a list of choices, or all the tools
inline constexpr std::size_t kMaxGrammarBytes = 64U << 10U;  // in Lark or GBNF
// The tools' grammar in a format that tags each argument, where each parameter has a copy of what it refers to.
inline constexpr std::size_t kMaxParameterRuleBytes = 4U << 20U;
inline constexpr std::size_t kMaxAnswerChoices = 65536;
inline constexpr int kMaxSubschemas = 100'000;  // in all of a request's schemas, written out
// For all the choices' grammars: by an estimate when the request is read, and by their sizes while it runs.
inline constexpr std::size_t kMaxGrammarBytesInAll = std::size_t{1} << 31U;

// Several of these in one request add up as the root of the sum of their squares, which is how their cost grows.
inline constexpr int kMaxRegexBytes = 8192;
inline constexpr int kMaxSchemaProperties = 5000;
inline constexpr std::size_t kMaxTerminalDepth = 64;  // of Lark's terminals that name one another

}  // namespace moebius
