#include "base/json_file.h"

#include <format>

#include "base/error.h"
#include "base/files.h"

namespace moebius {
namespace {

constexpr int kMaxDepth = 32;

// The library parses any depth, but copies and prints by recursion.
bool is_deeper_than(const nlohmann::json& value, int depth) {  // NOLINT(misc-no-recursion)
  if (!value.is_structured()) {
    return false;
  }
  bool deeper = depth == 0;
  for (const nlohmann::json& child : value) {
    deeper = deeper || is_deeper_than(child, depth - 1);
  }
  return deeper;
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text, std::string_view source) {
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    throw Error(std::format("{} is not valid JSON in UTF-8: it goes wrong at byte {}", source, error.byte));
  } catch (const nlohmann::json::out_of_range&) {
    throw Error(std::format("{} is not valid JSON: a number is out of range", source));
  }
  if (!value.is_object()) {
    throw Error(std::format("{} must be a JSON object", source));
  }
  if (is_deeper_than(value, kMaxDepth)) {
    throw Error(std::format("{} is nested more than {} deep", source, kMaxDepth));
  }
  return value;
}

nlohmann::json read_optional_json(const std::filesystem::path& path) {
  return is_present(path) ? parse_json_object(read_text_file(path), path.string()) : nlohmann::json::object();
}

}  // namespace moebius
