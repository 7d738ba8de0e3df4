// Gives a model its draft layer. Private to this folder. Each function throws an Error that says why it cannot.
#pragma once

#include <filesystem>

#include "model/config.h"
#include "model/family.h"
#include "model/spec.h"

namespace moebius {

// `stored` is the checkpoint's config without overrides, and `model` has no formats yet.
ModelSpec with_mtp_layer(ModelSpec model, const Config& stored, const Family& family);
void require_draft_tensors(const std::filesystem::path& folder, const ModelSpec& model);

// As SpecForge or Speculators saves it. It stays in BF16, so `model` has its formats already.
void add_eagle3_layer(ModelSpec& model, const std::filesystem::path& folder, bool uses_weights);

}  // namespace moebius
