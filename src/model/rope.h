// RoPE's part of a config.json. Private to this folder; spec.h declares rope_frequencies.
#pragma once

#include "model/config.h"
#include "model/spec.h"

namespace moebius {

// Leaves the scaling in rope_scaling, under a rope_type, and the base in rope_theta, however `config` spelt them.
void respell_rope(nlohmann::json& config);

// Sets the base and the scaling. YaRN also raises the model's positions and its attention scale.
// Both `config` and `overrides`, which it includes, have been respelt.
void read_rope(const Config& config, const nlohmann::json& overrides, Mixer& mixer, int& max_positions);

}  // namespace moebius
