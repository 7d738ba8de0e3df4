// Reads the small files of a model's folder. Each Error names the file.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace moebius {

// Whether an optional file or folder is there. One that may be there but cannot be reached, such as a link to
// nothing, is an error: going on without it would serve another model.
bool is_present(const std::filesystem::path& path);

// Without a byte order mark.
std::string read_text_file(const std::filesystem::path& path);

// Whether `name`, as a path, is printable and leads straight down from a folder.
bool leads_down(std::string_view name);

}  // namespace moebius
