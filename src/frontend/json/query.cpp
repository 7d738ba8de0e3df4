#include "frontend/json/query.h"

#include <ranges>

#include "frontend/json/api_error.h"

namespace moebius {

std::vector<std::string_view> query_values(std::string_view query, std::string_view name) {
  std::vector<std::string_view> values;
  for (const auto part : std::views::split(query, '&')) {
    const std::string_view pair(part.begin(), part.end());
    if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) {
      values.push_back(pair.substr(name.size() + 1));
    }
  }
  return values;
}

std::optional<std::string_view> query_value(std::string_view query, std::string_view name) {
  const std::vector<std::string_view> values = query_values(query, name);
  return values.empty() ? std::nullopt : std::optional(values.front());
}

bool query_flag(std::string_view query, std::string_view name, bool otherwise) {
  const std::string_view value = query_value(query, name).value_or(otherwise ? "1" : "0");
  const bool is_true = value == "true" || value == "True" || value == "1";
  if (!is_true && value != "false" && value != "False" && value != "0") {
    throw ApiError::in_field(name, "must be true or false");
  }
  return is_true;
}

}  // namespace moebius
