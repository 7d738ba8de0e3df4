// Writes a Lark grammar out as one regular expression. That is the only form that llguidance can enforce inside a JSON
// string, whose characters are escaped.
#pragma once

#include <string>
#include <string_view>

namespace moebius {

// It matches the texts that `start` does. Throws an Error if the grammar is malformed or too large, has a rule that
// leads back to itself, or uses one of llguidance's additions to Lark.
std::string lark_as_regex(std::string_view source);

}  // namespace moebius
