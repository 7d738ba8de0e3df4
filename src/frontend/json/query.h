// The parameters after a path's question mark. Their values are words and numbers, so escapes are left as they are.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace moebius {

std::vector<std::string_view> query_values(std::string_view query, std::string_view name);
// The first of them.
std::optional<std::string_view> query_value(std::string_view query, std::string_view name);
// Throws an ApiError unless it is true or false, in the spelling of JSON or of Python, or 1 or 0.
bool query_flag(std::string_view query, std::string_view name, bool otherwise);

}  // namespace moebius
