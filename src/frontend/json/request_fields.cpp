#include "frontend/json/request_fields.h"

#include <cmath>

#include "frontend/json/api_error.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

bool is_number_in(const Json& value, double lowest, double highest) {
  return kind_of(value) == JsonKind::kNumber && number_of(value) >= lowest && number_of(value) <= highest;
}

// 16.0 counts: some languages write every number so.
bool is_integer_in(const Json& value, int lowest, int highest) {
  return is_number_in(value, lowest, highest) && std::trunc(number_of(value)) == number_of(value);
}

template <typename Number>
std::string range(Number lowest, Number highest) {
  std::string text = " from ";
  JsonWriter(text).number(lowest);
  JsonWriter(text.append(" to ")).number(highest);
  return text;
}

}  // namespace

RequestFields::RequestFields(const Json& object, const std::string& path)
    : object_(&object), prefix_(path.empty() ? path : path + ".") {
  if (kind_of(object) != JsonKind::kObject) {
    throw ApiError::in_field(path, "must be an object");
  }
}

const Json* RequestFields::find(std::string_view name) const {
  const Json* value = member_of(*object_, name);
  return value == nullptr || kind_of(*value) == JsonKind::kNull ? nullptr : value;
}

const Json& RequestFields::require(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) {
    reject(name, "is required");
  }
  return *value;
}

void RequestFields::reject(std::string_view name, std::string_view complaint) const {
  throw ApiError::in_field(path_of(name), complaint);
}

RequestFields RequestFields::object(std::string_view name) const {
  const Json* value = find(name);
  return RequestFields(value == nullptr ? empty_object() : *value, path_of(name));
}

std::vector<RequestFields> RequestFields::objects(std::string_view name, std::size_t most) const {
  std::vector<RequestFields> objects;
  if (const Json* list = find_kind(name, JsonKind::kList, "a list")) {
    require_at_most(name, *list, most);
    for (std::size_t i = 0; i < size_of(*list); ++i) {
      objects.emplace_back(item_of(*list, i), path_of(name) + "[" + std::to_string(i) + "]");
    }
  }
  return objects;
}

bool RequestFields::flag(std::string_view name, bool otherwise) const {
  const Json* value = find_kind(name, JsonKind::kBoolean, "true or false");
  return value == nullptr ? otherwise : boolean_of(*value);
}

std::optional<std::string> RequestFields::string(std::string_view name) const {
  const Json* value = find_kind(name, JsonKind::kString, "a string");
  return value == nullptr ? std::nullopt : std::optional<std::string>(string_of(*value));
}

std::string_view RequestFields::required_string(std::string_view name) const {
  const Json* value = find_kind(name, JsonKind::kString, "a string");
  return string_of(value == nullptr ? require(name) : *value);
}

std::optional<double> RequestFields::number(std::string_view name, double lowest, double highest) const {
  const Json* value = find(name);
  if (value != nullptr && !is_number_in(*value, lowest, highest)) {
    reject(name, "must be a number" + range(lowest, highest));
  }
  return value == nullptr ? std::nullopt : std::optional(number_of(*value));
}

std::optional<int> RequestFields::integer(std::string_view name, int lowest, int highest) const {
  const Json* value = find(name);
  if (value != nullptr && !is_integer_in(*value, lowest, highest)) {
    reject(name, "must be an integer" + range(lowest, highest));
  }
  return value == nullptr ? std::nullopt : std::optional(static_cast<int>(number_of(*value)));
}

std::optional<std::uint64_t> RequestFields::bits(std::string_view name) const {
  const Json* value = find(name);
  if (value != nullptr && !bits_of(*value)) {
    reject(name, "must be an integer of at most 64 bits");
  }
  return value == nullptr ? std::nullopt : bits_of(*value);
}

std::vector<std::string> RequestFields::strings(std::string_view name, std::size_t most) const {
  constexpr std::string_view kExpected = "a string or a list of strings";
  if (const Json* value = find(name); value != nullptr && kind_of(*value) == JsonKind::kString) {
    return {std::string(string_of(*value))};
  }
  std::vector<std::string> strings;
  if (const Json* list = find_kind(name, JsonKind::kList, kExpected)) {
    require_at_most(name, *list, most);
    for (std::size_t i = 0; i < size_of(*list); ++i) {
      if (kind_of(item_of(*list, i)) != JsonKind::kString) {
        reject(name, std::string("must be ").append(kExpected));
      }
      strings.emplace_back(string_of(item_of(*list, i)));
    }
  }
  return strings;
}

const Json* RequestFields::find_kind(std::string_view name, JsonKind kind, std::string_view expected) const {
  const Json* value = find(name);
  if (value != nullptr && kind_of(*value) != kind) {
    reject(name, std::string("must be ").append(expected));
  }
  return value;
}

void RequestFields::require_at_most(std::string_view name, const Json& list, std::size_t most) const {
  if (size_of(list) > most) {
    reject(name, "has " + std::to_string(size_of(list)) + " items, and may have " + std::to_string(most));
  }
}

std::optional<std::string> read_name(const RequestFields& fields, std::string_view name) {
  std::optional<std::string> text = fields.string(name);
  if (text && text->size() > kMaxNameBytes) {
    fields.reject(name, "may have at most " + std::to_string(kMaxNameBytes) + " bytes");
  }
  return text;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kBytes = 128;
  return std::string(text.substr(0, kBytes)).append(text.size() > kBytes ? "..." : "");
}

}  // namespace moebius
