// What a model's generation_config.json asks of every request that does not say otherwise.
#pragma once

#include "frontend/model/served_model.h"

namespace moebius {

// Sets the model's defaults, and adds to its end tokens, from the files in its folder. Throws an Error that names any
// setting that would change what transformers generates, and that Moebius lacks, unless the overrides set it to null.
// The options may take the defaults from elsewhere, but never the end tokens.
void read_generation_config(ServedModel& model, const ServedModelOptions& options);

// Throws what that would of the options.
void validate_generation_options(const ServedModelOptions& options);

}  // namespace moebius
