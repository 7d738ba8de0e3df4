// Gives each of a model's matrices its format, before any memory is planned.
#pragma once

#include <filesystem>

#include "model/quantized/rules.h"
#include "model/spec.h"

namespace moebius {

// By the tensors in `folder` if the options use its weights, since configs' lists are unreliable, and otherwise by the
// rules. Throws an Error that names a tensor which fits none of the rules' formats, or the flag if it conflicts.
void assign_formats(ModelSpec& model, const Quantization& quantization, const std::filesystem::path& folder,
                    const ModelOptions& options);

}  // namespace moebius
