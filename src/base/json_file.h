// Reads the JSON that comes with a model. The JSON library's header is heavy, so no public header includes this one.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace moebius {

// Throws an Error that starts with `source` unless the text is a JSON object, shallow enough to copy and print.
nlohmann::json parse_json_object(std::string_view text, std::string_view source);

// The same for a file that a model need not have: an empty object if it is not present.
nlohmann::json read_optional_json(const std::filesystem::path& path);

}  // namespace moebius
