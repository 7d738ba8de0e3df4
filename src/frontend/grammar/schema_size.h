// How large llguidance makes a schema. Where two schemas apply to one value, as with "allOf" or a "$ref" that has a
// constraint beside it, it copies what they refer to and does not meter the copies. So a few lines can double the size.
#pragma once

#include <optional>

#include "frontend/json/request_body.h"

namespace moebius {

// An estimate, in subschemas, that errs on the large side. It stops counting somewhere above `most`, which so bounds
// its own work. None if the schema may copy targets that only an "$id" or an anchor names.
std::optional<double> written_out_size(const Json& schema, double most);

}  // namespace moebius
