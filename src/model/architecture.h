// What two configs must have in common to describe the same function of the same weights.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "model/spec.h"

namespace moebius {

// Names, which are config.json's where it has one, and values. Two models have the same names up to their first
// difference. The context length and the end tokens are left out: no logit depends on them.
std::vector<std::pair<std::string, std::string>> architecture_of(const ModelSpec& model);

// Throws an Error that names the first difference.
void require_same_architecture(const ModelSpec& given, const ModelSpec& served);

// For a checkpoint that does not say how it is quantized. Throws an Error if its tensors could not show that either.
void require_evident_dialect(const ModelSpec& served);

}  // namespace moebius
