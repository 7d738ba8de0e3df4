#include "frontend/grammar/parameter_schema.h"

#include <array>
#include <utility>

namespace moebius {
namespace {

constexpr int kMaxTypeDepth = 64;

// By their beginnings, because hand-written tools also have "str", "int" and "bool".
constexpr auto kTypeNames = std::to_array<std::pair<std::string_view, ValueTypes>>({{"str", kStringType},
                                                                                    {"int", kIntegerType},
                                                                                    {"num", kNumberType},
                                                                                    {"bool", kBooleanType},
                                                                                    {"null", kNullType},
                                                                                    {"array", kArrayType},
                                                                                    {"object", kObjectType}});

ValueTypes type_named(const Json& name) {
  for (const auto& [beginning, type] : kTypeNames) {
    if (kind_of(name) == JsonKind::kString && string_of(name).starts_with(beginning)) {
      return type;
    }
  }
  return kAnyType;
}

ValueTypes type_of_literal(const Json& value) {
  constexpr auto kByKind =
      std::to_array<ValueTypes>({kNullType, kBooleanType, kNumberType, kStringType, kArrayType, kObjectType});
  return kByKind.at(static_cast<std::size_t>(kind_of(value)));
}

ValueTypes union_of(const std::vector<const Json*>& items, const auto& types_of_item) {
  ValueTypes types = items.empty() ? kAnyType : 0;
  for (const Json* item : items) {
    types |= types_of_item(*item);
  }
  return types;
}

}  // namespace

std::vector<const Json*> list_in(const Json& schema, std::string_view name) {
  std::vector<const Json*> items;
  const Json* list = member_of(schema, name);
  for (std::size_t i = 0; list != nullptr && kind_of(*list) == JsonKind::kList && i < size_of(*list); ++i) {
    items.push_back(&item_of(*list, i));
  }
  return items;
}

ParameterSchema::ParameterSchema(std::string_view json) : root_(parse_object(json)), object_(root_.get()) {
  const Json* target = target_of(*root_);
  if (target != nullptr && kind_of(*target) == JsonKind::kObject && member_of(*root_, "properties") == nullptr) {
    object_ = target;
  }
}

std::vector<JsonMember> ParameterSchema::properties() const {
  const Json* given = member_of(*object_, "properties");
  return members_of(given != nullptr && kind_of(*given) == JsonKind::kObject ? *given : empty_object());
}

const Json& ParameterSchema::others() const {
  const Json* given = member_of(*object_, "additionalProperties");
  return given != nullptr ? *given : empty_object();
}

const Json* ParameterSchema::target_of(const Json& schema) {
  const Json* reference = kind_of(schema) == JsonKind::kObject ? member_of(schema, "$ref") : nullptr;
  if (reference == nullptr || kind_of(*reference) != JsonKind::kString || !string_of(*reference).starts_with('#')) {
    return nullptr;
  }
  const Json* target = root_.get();
  std::string_view path = string_of(*reference).substr(1);
  while (path.starts_with('/') && target != nullptr && kind_of(*target) == JsonKind::kObject) {
    const std::string_view name = path.substr(1, path.find('/', 1) - 1);
    path.remove_prefix(1 + name.size());
    const auto [members, is_new] = members_.try_emplace(target);
    for (const JsonMember& member : members_of(is_new ? *target : empty_object())) {
      members->second.emplace(member.name, member.value);
    }
    const auto found = members->second.find(name);
    target = found == members->second.end() ? nullptr : found->second;
  }
  return path.empty() ? target : nullptr;
}

ValueTypes ParameterSchema::types_of(const Json& schema, int depth) {
  if (kind_of(schema) != JsonKind::kObject || depth > kMaxTypeDepth) {
    return kAnyType;
  }
  const auto [known, is_new] = types_.try_emplace(&schema, kAnyType);  // which also ends a cycle
  if (!is_new) {
    return known->second;
  }
  const auto inner = [&](const Json& part) { return types_of(part, depth + 1); };
  ValueTypes types = union_of(list_in(schema, "enum"), type_of_literal) & union_of(list_in(schema, "anyOf"), inner) &
                     union_of(list_in(schema, "oneOf"), inner);
  if (const Json* type = member_of(schema, "type")) {
    types &= type_named(*type) & union_of(list_in(schema, "type"), type_named);
  }
  if (const Json* literal = member_of(schema, "const")) {
    types &= type_of_literal(*literal);
  }
  for (const Json* part : list_in(schema, "allOf")) {
    types &= inner(*part);
  }
  if (const Json* target = target_of(schema)) {
    types &= inner(*target);
  }
  return known->second = types;
}

ParameterTypes ParameterSchema::types() {
  ParameterTypes types{.others = types_of(others())};
  for (const auto& [name, schema] : properties()) {
    types.named.emplace(name, types_of(*schema));
  }
  return types;
}

}  // namespace moebius
