// Checks a folder of new weights against the model being served, before the engine hears of it.
#pragma once

#include <filesystem>
#include <memory>

#include "frontend/model/served_model.h"
#include "model/checkpoint.h"

namespace moebius {

// Reads the files' headers, and config.json if there is one. Throws an Error that names what is wrong.
std::shared_ptr<const Checkpoint> open_update(const std::filesystem::path& folder, const ServedModel& model);

}  // namespace moebius
