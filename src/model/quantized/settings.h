// Reads a quantization config, in any dialect. Private to src/model, like config.h.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/error.h"
#include "model/config.h"
#include "model/quantized/rules.h"

namespace moebius {

// From config.json, or else from another file in `folder`, if that is not empty. Throws an Error that names a setting
// which is not computed here, or not known.
Quantization read_quantization(const Config& config, const std::filesystem::path& folder);

// One for each dialect. `int4` is the encoding that INT4 has if its scales are of the model's own type.
Quantization read_fp8(const Config& settings);
Quantization read_mxfp4(const Config& settings);
Quantization read_modelopt(const Config& settings);
Quantization read_awq(const Config& settings);
Quantization read_gptq(const Config& settings);
Quantization read_compressed_tensors(const Config& settings, Encoding int4);

// In lower case. The first word is the default.
std::string read_word(const Config& settings, std::string_view key, std::initializer_list<std::string_view> words);
// Columns that share a scale, or 0 for all of them.
int read_group(const Config& settings, std::string_view key);
// The side of a square.
int read_block(const Config& settings, std::string_view key);
// Refuses a key that has a value and was not asked for, unless it is among `harmless`, which has spaces between keys.
void refuse_other_keys(const Config& settings, std::string_view harmless);

}  // namespace moebius
