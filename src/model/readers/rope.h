// RoPE's part of a config.json. spec.h declares rope_frequencies.
#pragma once

#include <string_view>

#include "model/config.h"
#include "model/spec.h"

namespace moebius {

struct RopeForm {
  bool partial = false;  // partial_rotary_factor says how much of a head turns
  int size = 0;          // or else this does; with neither, all of it turns
  std::string_view base_key = "rope_theta";
  std::string_view layer_type;  // if the config may have a section of settings for each
};

// Leaves the scaling in rope_scaling, under a rope_type, and the base in rope_theta, however `config` spelt them.
void respell_rope(nlohmann::json& config);

// From a config that has been respelt. YaRN also raises the model's positions, and the mixer's scale or RoPE's gain.
void read_rope(const Config& config, const RopeForm& form, Mixer& mixer, int& max_positions);

}  // namespace moebius
