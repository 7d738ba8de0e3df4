// What a config.json may ask of transformers that is not computed here. Private to this folder, like config.h.
#pragma once

#include "model/config.h"
#include "model/family.h"

namespace moebius {

// Each throws an Error that names the setting.
void refuse_other_architectures(const Config& config, const Family& family);
void refuse_unsupported_settings(const Config& config);
void refuse_windows(const Config& config, const Family& family, int max_positions);

}  // namespace moebius
