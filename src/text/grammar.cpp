#include "text/grammar.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/bridge/grammar.h"

namespace moebius {
namespace {

// What a grammar may cost, in llguidance's units. Its own figures put the most work for one token at some 20 ms, and a
// lexer's state at up to 2 kB.
constexpr std::string_view kCostLimits = R"({
  "max_grammar_size": 500000, "initial_lexer_fuel": 1000000, "max_lexer_states": 50000,
  "max_items_in_row": 2000, "step_lexer_fuel": 200000, "step_max_items": 50000, "verbose_errors": false})";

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

struct GrammarCompiler::State {
  Tokenizer tokenizer;
  std::vector<std::string> spellings;
  TokenBits all_tokens;
  TokenBits all_but_end_tokens;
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
  }
  state->all_but_end_tokens = state->all_tokens;
  for (const TokenId token : end_tokens) {
    set_allowed(state->all_but_end_tokens, token, false);
  }

  std::vector<bridge::Bytes> views(vocabulary);
  std::ranges::transform(state->spellings, views.begin(), bridge::bytes);
  bridge::GrammarsHandle* handle = nullptr;
  bridge::call("cannot index the vocabulary for grammars", bridge::moebius_grammars_open, state->tokenizer.handle(),
               bridge::Spellings{views.data(), views.size()}, bridge::Tokens{end_tokens.data(), end_tokens.size()},
               bridge::bytes(kCostLimits), &handle);
  state->handle.reset(handle);
  state_ = std::move(state);
}

GrammarMatcher GrammarCompiler::compile(const Grammar& grammar) const {
  bridge::MatcherHandle* handle = nullptr;
  call(bridge::moebius_matcher_open, state_->handle.get(),
       bridge::bytes(grammar.notation == Grammar::Notation::kRegex ? "regex" : "lark"), bridge::bytes(grammar.source),
       stack_bytes_for(grammar), &handle);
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

}  // namespace moebius
