// Where a prompt's tokens lie in its text.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/tokenizer.h"

namespace moebius {

// For each token, how many characters of `text` begin before it. Either the tokens were encoded from the text, or the
// text was decoded from them with their special tokens.
std::vector<std::size_t> token_offsets(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                                       std::string_view text);

}  // namespace moebius
