// Finds the model that a user names: a folder, or a Hugging Face id, downloaded into the standard cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/progress.h"
#include "hub/settings.h"

namespace moebius {

enum class ModelFiles : std::uint8_t {
  kWithoutWeights,  // configuration, tokenizer and chat template
  kWithWeights,     // those and the safetensors checkpoint
};

// Throws if the model cannot run. It is shown the small files before any weights are downloaded, and all the files of a
// new commit before that takes the place of a cached one.
using ModelCheck = std::function<void(const std::filesystem::path& folder, ModelFiles files)>;

// Returns the folder that holds `model`'s files, downloading those that the cache lacks or has wrong. A cached model
// works when the hub cannot be reached. Throws Error if the model does not exist, is gated, or can be neither fetched
// nor found.
std::filesystem::path resolve_model(const std::string& model, ModelFiles files, const Progress& progress,
                                    const HubSettings& settings = HubSettings::from_environment(),
                                    const ModelCheck& check_model = {});

}  // namespace moebius
