#include "frontend/grammar/schema_literals.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "frontend/json/json_writer.h"

namespace moebius {
namespace {

constexpr auto kRemarks = std::to_array<std::string_view>({"$comment", "description", "title"});
constexpr auto kHoldSchemas = std::to_array<std::string_view>(
    {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"});
constexpr auto kNameSchemas =
    std::to_array<std::string_view>({"$defs", "definitions", "patternProperties", "properties"});

bool is_among(const auto& names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

bool has_type(const Json& value, std::string_view type) {
  const JsonKind kind = kind_of(value);
  return (type == "string" && kind == JsonKind::kString) || (type == "number" && kind == JsonKind::kNumber) ||
         (type == "integer" && kind == JsonKind::kNumber && bits_of(value));
}

// Those of its "const", or else of its "enum".
std::vector<const Json*> literals_in(const Json& schema) {
  if (const Json* constant = member_of(schema, "const")) {
    return {constant};
  }
  std::vector<const Json*> literals;
  const Json* list = member_of(schema, "enum");
  for (std::size_t i = 0; list != nullptr && kind_of(*list) == JsonKind::kList && i < size_of(*list); ++i) {
    literals.push_back(&item_of(*list, i));
  }
  return literals;
}

bool is_needless_type(const JsonMember& member, const Json& schema) {
  if (member.name != "type" || kind_of(*member.value) != JsonKind::kString) {
    return false;
  }
  const std::vector<const Json*> literals = literals_in(schema);
  return !literals.empty() &&
         std::ranges::all_of(literals, [&](const Json* each) { return has_type(*each, string_of(*member.value)); });
}

// None if the schema asks for anything else.
std::vector<const Json*> only_literals_of(const Json& schema) {
  if (kind_of(schema) != JsonKind::kObject) {
    return {};
  }
  const auto asks = [&](const JsonMember& each) {
    return !is_among(kRemarks, each.name) && !is_needless_type(each, schema);
  };
  return std::ranges::count_if(members_of(schema), asks) == 1 ? literals_in(schema) : std::vector<const Json*>();
}

// A "oneOf" of these is an "anyOf". Other values can be equal though their texts differ.
bool are_distinct_literals(const Json& alternatives) {
  std::unordered_set<std::string> seen;
  const auto is_new = [&seen](const Json* each) {
    return (has_type(*each, "string") || has_type(*each, "integer")) && seen.insert(text_of(*each)).second;
  };
  for (std::size_t i = 0; i < size_of(alternatives); ++i) {
    const std::vector<const Json*> literals = only_literals_of(item_of(alternatives, i));
    if (literals.empty() || !std::ranges::all_of(literals, is_new)) {
      return false;
    }
  }
  return true;
}

void write_schema(JsonWriter& json, const Json& schema);

void write_alternatives(JsonWriter& json, const Json& alternatives) {
  std::vector<const Json*> literals;
  std::unordered_set<std::string> seen;
  json.begin_array();
  for (std::size_t i = 0; i < size_of(alternatives); ++i) {
    const std::vector<const Json*> own = only_literals_of(item_of(alternatives, i));
    literals.insert(literals.end(), own.begin(), own.end());
    if (own.empty() && seen.insert(text_of(item_of(alternatives, i))).second) {
      write_schema(json, item_of(alternatives, i));
    }
  }
  if (!literals.empty()) {
    json.begin_object().key("enum").begin_array();
    for (const Json* literal : literals) {
      json.raw(text_of(*literal));
    }
    json.end_array().end_object();
  }
  json.end_array();
}

void write_keyword(JsonWriter& json, std::string_view name, const Json& value) {
  const JsonKind kind = kind_of(value);
  json.key(name);
  if (kind == JsonKind::kList && (name == "anyOf" || (name == "oneOf" && are_distinct_literals(value)))) {
    write_alternatives(json, value);
  } else if (kind == JsonKind::kList && is_among(kHoldSchemas, name)) {
    json.begin_array();
    for (std::size_t i = 0; i < size_of(value); ++i) {
      write_schema(json, item_of(value, i));
    }
    json.end_array();
  } else if (kind == JsonKind::kObject && is_among(kNameSchemas, name)) {
    json.begin_object();
    for (const auto& [key, schema] : members_of(value)) {
      write_schema(json.key(key), *schema);
    }
    json.end_object();
  } else if (is_among(kHoldSchemas, name)) {
    write_schema(json, value);
  } else {
    json.raw(text_of(value));
  }
}

void write_schema(JsonWriter& json, const Json& schema) {
  if (kind_of(schema) != JsonKind::kObject) {
    json.raw(text_of(schema));
    return;
  }
  json.begin_object();
  for (const JsonMember& member : members_of(schema)) {
    if (!is_needless_type(member, schema)) {
      write_keyword(json, member.name, *member.value);
    }
  }
  json.end_object();
}

}  // namespace

std::string with_literals_gathered(const Json& schema) {
  std::string text = text_of(schema);
  // A "$ref" may name an alternative by its place.
  if (text.find("/anyOf/") == std::string::npos && text.find("/oneOf/") == std::string::npos) {
    text.clear();
    JsonWriter json(text);
    write_schema(json, schema);
  }
  return text;
}

}  // namespace moebius
