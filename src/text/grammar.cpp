#include "text/grammar.h"

#include <algorithm>
#include <cctype>
#include <format>
#include <utility>

#include "base/error.h"
#include "bridge/bridge.h"

namespace moebius {
namespace {

// Any of an object's optional properties may come next, so the parser has items for each. Beyond this many subschemas
// no more are allowed, since its time grows with the square of their number.
constexpr int kWidestSchema = 6000;

// What a grammar may cost, in llguidance's units. Its own figures put the least of these at some 20 ms for one token.
// The lexer's states have no limit, because many texts share them: those who hold matchers watch their memory.
std::string cost_limits_for(const Grammar& grammar) {
  const std::size_t bytes = grammar.source.size();
  const int width = std::min(grammar.subschemas, kWidestSchema);
  return std::format(R"({{"max_grammar_size": 500000, "max_lexer_states": 100000000, "verbose_errors": false,
    "initial_lexer_fuel": {}, "step_lexer_fuel": {}, "max_items_in_row": {}, "step_max_items": {}}})",
                     1'000'000 + (16 * bytes), 200'000 + (4 * bytes), 2000 + (5 * width), 50'000 + (200 * width));
}

// llguidance tells a special token by this first byte, which is never in UTF-8.
constexpr char kSpecialMark = '\xFF';

// The library's reasons can quote a whole schema.
constexpr std::size_t kMaxReasonBytes = 400;

// The compiler recurses along rules, "$ref"s and properties without limit, and an overflow would end the process. Only
// the part of a stack that is used takes memory.
std::size_t stack_bytes_for(const Grammar& grammar) {
  constexpr std::size_t kLeast = 8U << 20U;
  constexpr std::size_t kPerSourceByte = 2048;
  return kLeast + (kPerSourceByte * grammar.source.size());
}

// Some of the library's reasons tell of its own insides, or advise options that a request cannot set.
std::string reason_for_clients(const std::string& reason) {
  if (reason == "NoExtensionBias") {
    return "no text can follow the grammar";
  }
  if (reason.find("'coerce_one_of'") != std::string::npos) {
    return "the alternatives of a `oneOf` may overlap: use `anyOf`";
  }
  if (reason.find("schema too large") != std::string::npos) {
    return "a schema takes more than llguidance's 50000 steps, of which a subschema with a `type` takes 3";
  }
  if (reason.find("too many expressions constructed") != std::string::npos) {
    return "one token's mask takes more than its limit of lexer fuel: simplify nested or counted repetitions";
  }
  if (reason.find("initial_lexer_fuel") != std::string::npos || reason.find("fuel exhausted") != std::string::npos ||
      reason.find("initial lexer configuration") != std::string::npos) {
    return "compiling it takes more than its limit of lexer fuel: simplify its regular expressions";
  }
  if (reason.starts_with("panic") || reason.find("<backtrace>") != std::string::npos) {
    return reason.find("symbols.len()") == std::string::npos ? "llguidance cannot handle it"
                                                             : "it needs more than 65525 symbols";
  }
  return reason.substr(0, std::min(reason.find("\n<non-verbose/>"), kMaxReasonBytes));
}

template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
  std::string reason;
  if (!function(arguments..., bridge::reply_into(reason))) {
    throw Error(reason_for_clients(reason));
  }
}

}  // namespace

GrammarMatcher::GrammarMatcher(const GrammarMatcher& other)
    : handle_(bridge::moebius_matcher_copy(other.handle_)), words_(other.words_) {}

GrammarMatcher::~GrammarMatcher() { bridge::moebius_matcher_close(handle_); }

TokenBits GrammarMatcher::allowed() {
  TokenBits bits(words_);
  call(bridge::moebius_matcher_mask, handle_, bits.data(), bits.size());
  return bits;
}

void GrammarMatcher::accept(TokenId token) { call(bridge::moebius_matcher_accept, handle_, token); }

bool GrammarMatcher::try_text(std::string_view text) {
  bool accepted = false;
  call(bridge::moebius_matcher_try_text, handle_, bridge::bytes(text), &accepted);
  return accepted;
}

void GrammarMatcher::own_lexer() { bridge::moebius_matcher_own_lexer(handle_); }

GrammarMemory GrammarMatcher::memory() const {
  GrammarMemory memory;
  call(bridge::moebius_matcher_measure, handle_, &memory.lexer_bytes, &memory.own_bytes);
  return memory;
}

struct GrammarCompiler::State {
  Tokenizer tokenizer;
  std::vector<std::string> spellings;
  TokenBits all_tokens;
  TokenBits all_but_end_tokens;
  TokenId end_token = 0;
  bool parts_words_from_quotes = true;
  std::unique_ptr<bridge::GrammarsHandle, void (*)(bridge::GrammarsHandle*)> handle{nullptr,
                                                                                    bridge::moebius_grammars_close};
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int vocabulary, std::vector<TokenId> end_tokens,
                                 std::span<const std::string_view> markers) {
  auto state = std::make_shared<State>(std::move(tokenizer));
  state->all_tokens.resize((vocabulary + 31) / 32);
  for (TokenId token = 0; token < vocabulary; ++token) {
    const std::string_view bytes = state->tokenizer.token_bytes(token);
    const bool special = state->tokenizer.is_special(token) && std::ranges::find(markers, bytes) == markers.end();
    const bool ends = std::ranges::find(end_tokens, token) != end_tokens.end();
    state->spellings.push_back(std::string(special || ends ? 1 : 0, kSpecialMark).append(bytes));
    set_allowed(state->all_tokens, token, true);
    const auto joins = [](unsigned char first, char second) { return std::isalpha(first) != 0 && second == '"'; };
    if (!special && std::ranges::adjacent_find(bytes, joins) != bytes.end()) {
      state->parts_words_from_quotes = false;
    }
  }
  state->end_token = end_tokens.front();
  state->all_but_end_tokens = state->all_tokens;
  for (const TokenId token : end_tokens) {
    set_allowed(state->all_but_end_tokens, token, false);
  }

  std::vector<bridge::Bytes> views(vocabulary);
  std::ranges::transform(state->spellings, views.begin(), bridge::bytes);
  bridge::GrammarsHandle* handle = nullptr;
  bridge::call("cannot index the vocabulary for grammars", bridge::moebius_grammars_open, state->tokenizer.handle(),
               bridge::View<bridge::Bytes>{views.data(), views.size()}, bridge::tokens(end_tokens), &handle);
  state->handle.reset(handle);
  state_ = std::move(state);
}

GrammarMatcher GrammarCompiler::compile(const Grammar& grammar) const {
  bridge::MatcherHandle* handle = nullptr;
  call(bridge::moebius_matcher_open, state_->handle.get(),
       bridge::bytes(grammar.notation == Grammar::Notation::kRegex ? "regex" : "lark"), bridge::bytes(grammar.source),
       bridge::bytes(cost_limits_for(grammar)), stack_bytes_for(grammar), &handle);
  return {handle, state_->all_tokens.size()};
}

const Tokenizer& GrammarCompiler::tokenizer() const { return state_->tokenizer; }

int GrammarCompiler::vocabulary() const { return static_cast<int>(state_->spellings.size()); }

std::string_view GrammarCompiler::text_of(TokenId token) const {
  const std::string& spelling = state_->spellings[token];
  return spelling.size() > 1 && spelling.front() == kSpecialMark ? std::string_view() : spelling;
}

const TokenBits& GrammarCompiler::all_tokens() const { return state_->all_tokens; }

const TokenBits& GrammarCompiler::all_but_end_tokens() const { return state_->all_but_end_tokens; }

bool GrammarCompiler::allows_end(const TokenBits& allowed) const { return is_allowed(allowed, state_->end_token); }

bool GrammarCompiler::parts_words_from_quotes() const { return state_->parts_words_from_quotes; }

}  // namespace moebius
