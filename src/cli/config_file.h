// Reads the YAML of --config, in which vLLM and SGLang take flags by their names without the dashes.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace moebius {

struct ConfigEntry {
  std::string flag;
  std::vector<std::string> values;  // a mapping has become JSON, and a null is no value
};

// Throws an Error, which shows no value.
std::vector<ConfigEntry> read_config_file(const std::filesystem::path& file);

}  // namespace moebius
