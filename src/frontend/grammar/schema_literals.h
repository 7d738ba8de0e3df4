// llguidance takes two or three of its limited steps for each alternative of a schema, but none for a value in an
// "enum" that stands alone. So long lists of literals are written that way.
#pragma once

#include <string>

#include "frontend/json/request_body.h"

namespace moebius {

// The text of a schema that allows the same values. Repeated alternatives are left out, those that are literals become
// one "enum", and a "type" that the literals beside it have anyway is dropped.
std::string with_literals_gathered(const Json& schema);

}  // namespace moebius
