// What a config.json may ask of transformers that is not computed here. Private to this folder, like config.h.
#pragma once

#include "model/config.h"
#include "model/family.h"

namespace moebius {

// Each throws an Error that names the setting.
void refuse_other_architectures(const Config& config, const Family& family);
// After the family has read its own.
void refuse_unread_settings(const Config& config, const ModelSpec& model);

// A window that no request can outgrow changes nothing.
bool can_be_outgrown(const Config& config, std::string_view key, int max_positions);

}  // namespace moebius
