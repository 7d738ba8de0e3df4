#include "frontend/grammar/parameter_schema.h"

#include <array>
#include <charconv>
#include <set>
#include <string>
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

std::string unescaped_step(std::string_view step) {
  std::string name;
  while (!step.empty()) {
    const bool is_escape = step.starts_with("~0") || step.starts_with("~1");
    name += step.starts_with("~1") ? '/' : step.front();
    step.remove_prefix(is_escape ? 2 : 1);
  }
  return name;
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

std::vector<ParameterSchema::Declaration> ParameterSchema::declarations() {
  std::vector<Declaration> found;
  std::vector<std::pair<const Json*, bool>> parts = {{object_, false}};
  std::set<const Json*> seen;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto [part, is_alternative] = parts[i];
    if (part == nullptr || kind_of(*part) != JsonKind::kObject || !seen.insert(part).second) {
      continue;
    }
    if (const Json* given = member_of(*part, "properties"); given != nullptr && kind_of(*given) == JsonKind::kObject) {
      for (const JsonMember& property : members_of(*given)) {
        found.push_back({property, part == object_, is_alternative});
      }
    }
    parts.emplace_back(target_of(*part), is_alternative);
    for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Json* branch : list_in(*part, keyword)) {
        parts.emplace_back(branch, is_alternative || keyword != "allOf");
      }
    }
  }
  return found;
}

std::vector<JsonMember> ParameterSchema::properties() {
  std::vector<JsonMember> merged;
  std::map<std::string_view, std::size_t> places;
  std::size_t own = 0;
  for (const Declaration& declaration : declarations()) {
    const auto [place, is_new] = places.try_emplace(declaration.property.name, merged.size());
    if (is_new) {
      merged.push_back(declaration.property);
      own += declaration.is_own ? 1 : 0;
    } else if (place->second >= own) {
      merged[place->second].value = &empty_object();
    }
  }
  return merged;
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
  while (path.starts_with('/') && target != nullptr) {
    const std::string_view step = path.substr(1, path.find('/', 1) - 1);
    path.remove_prefix(1 + step.size());
    target = step_into(*target, step);
  }
  return path.empty() ? target : nullptr;
}

const Json* ParameterSchema::step_into(const Json& parent, std::string_view step) {
  if (kind_of(parent) == JsonKind::kList) {
    std::size_t index = size_of(parent);
    const char* end = std::from_chars(step.data(), step.data() + step.size(), index).ptr;
    return end == step.data() + step.size() && index < size_of(parent) ? &item_of(parent, index) : nullptr;
  }
  const auto [members, is_new] = members_.try_emplace(&parent);
  for (const JsonMember& member :
       members_of(is_new && kind_of(parent) == JsonKind::kObject ? parent : empty_object())) {
    members->second.emplace(member.name, member.value);
  }
  const auto found = members->second.find(unescaped_step(step));
  return found == members->second.end() ? nullptr : found->second;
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
  std::map<std::string_view, ValueTypes> alternatives;
  for (const Declaration& declaration : declarations()) {
    const ValueTypes declared = types_of(*declaration.property.value);
    ValueTypes& named = types.named.try_emplace(std::string(declaration.property.name), kAnyType).first->second;
    if (!declaration.is_alternative) {
      named &= declared;
    } else if (declared != kAnyType) {
      alternatives[declaration.property.name] |= declared;
    }
  }
  // An alternative may say nothing of a parameter, so the others only stand in for a type that is not given.
  for (const auto& [name, declared] : alternatives) {
    ValueTypes& named = types.named.find(name)->second;
    named = named == kAnyType ? declared : named;
  }
  return types;
}

}  // namespace moebius
