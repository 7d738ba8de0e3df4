#pragma once

#include <nlohmann/json_fwd.hpp>

#include "base/files.h"

namespace moebius {
nlohmann::json read_optional_json(const std::filesystem::path& path);
}

namespace moebius::text_files {

inline constexpr auto& read_text = read_text_file;
inline constexpr auto& read_json_object = read_optional_json;

}  // namespace moebius::text_files
