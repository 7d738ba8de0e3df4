// Reads the YAML of --config, in which vLLM and SGLang take flags by their names without the dashes.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace moebius {

// The words of each entry's flag, as a command line would have them. A mapping becomes JSON. Throws an Error.
std::vector<std::vector<std::string>> read_config_file(const std::filesystem::path& file);

}  // namespace moebius
