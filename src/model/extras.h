// The tensors that a checkpoint may hold besides the model's own, because no logit depends on them.
#pragma once

#include <string_view>
#include <vector>

#include "model/spec.h"

namespace moebius {

// `unused` are the names that the model has no place for. Throws an Error that names the first that is no known extra.
void require_only_extras(std::vector<std::string_view> unused, const ModelSpec& model);

}  // namespace moebius
