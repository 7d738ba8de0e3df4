#include "frontend/grammar/parameter_rules.h"

#include <algorithm>
#include <array>
#include <format>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr int kMaxAlternativeDepth = 16;

// A strict tool may not have these on its arguments' object, or on a string.
constexpr auto kNotOnArguments = std::to_array<std::string_view>(
    {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties", "propertyNames",
     "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"});
constexpr auto kNotOnStrings =
    std::to_array<std::string_view>({"$ref", "allOf", "anyOf", "oneOf", "not", "if", "pattern", "format"});
constexpr auto kOwnConstraints = std::to_array<std::string_view>({"type", "enum", "const", "minLength", "maxLength"});

constexpr auto kOtherTypeNames = std::to_array<std::pair<ValueTypes, std::string_view>>({{kIntegerType, "integer"},
                                                                                         {kFractionType, "number"},
                                                                                         {kBooleanType, "boolean"},
                                                                                         {kNullType, "null"},
                                                                                         {kArrayType, "array"},
                                                                                         {kObjectType, "object"}});

std::string either(const std::vector<std::string>& alternatives) {
  std::string text;
  for (const std::string& alternative : alternatives) {
    text.append(text.empty() ? "(" : " | ").append(alternative);
  }
  return text + ")";
}

std::optional<std::uint32_t> length_in(const Json& schema, std::string_view name) {
  const Json* given = member_of(schema, name);
  if (given == nullptr || !given->is_number()) {
    return std::nullopt;
  }
  return static_cast<std::uint32_t>(std::clamp(number_of(*given), 0.0, 1e9));
}

// Points references at a copy of the root under "$defs", and notes which of the root's members they lead into.
void move_references(Json& value, std::set<std::string>& entered) {
  for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) {
    if (value.is_object() && item.key() == "$ref" && item->is_string() && string_of(*item).starts_with('#')) {
      const std::string path(string_of(*item).substr(1));
      entered.insert(path.empty() ? path : path.substr(1, path.find('/', 1) - 1));
      *item = "#/$defs/root" + path;
    } else {
      move_references(*item, entered);
    }
  }
}

}  // namespace

std::string ParameterRules::add(const Tool& tool) {
  ParameterSchema schema(tool.parameters.json);
  tool_ = &tool;
  schema_ = &schema;
  require_enforced(schema.object(), kNotOnArguments);

  std::set<std::string_view> required;
  for (const Json* name : list_in(schema.object(), "required")) {
    if (name->is_string()) {
      required.insert(string_of(*name));
    }
  }
  std::string sequence;
  const auto add_parameter = [&](std::string_view name, const Json& value, bool is_required) {
    require_spellable(format_->parameter, name);
    const std::string rule = parameter(lark_literal(std::string(format_->parameter.open).append(name)), value);
    sequence.append(" ").append(rule).append(is_required ? "" : "?");
  };
  for (const auto& [name, value] : schema.properties()) {
    if (*value != false) {
      add_parameter(name, *value, required.erase(name) > 0);
    }
  }
  for (const std::string_view name : required) {
    add_parameter(name, schema.others(), true);
  }
  if (sequence.empty() && schema.others() != false) {
    sequence = parameter(lark_literal(format_->parameter.open) + " /[A-Za-z0-9_.-]{1,64}/", schema.others()) + "*";
  }
  return sequence;
}

std::string ParameterRules::parameter(std::string_view key, const Json& schema) {
  Alternatives values;
  add_alternatives(schema.is_object() ? schema : empty_object(), 0, values);
  const CallElement& tags = format_->parameter;
  const std::string padding(format_->padding);
  const std::string_view close = trim(tags.close);
  std::vector<std::string> forms;
  if (!values.strings.empty()) {
    forms.push_back(lark_literal(std::string(tags.middle) + padding) + " " + either(values.strings));
  }
  // Where no tag tells them apart, any string already spells every other value.
  const bool marks_json = !format_->json_middle.empty();
  if (!values.others.empty() && (marks_json || std::ranges::count(values.strings, any_string_) == 0)) {
    forms.push_back(lark_literal(std::string(marks_json ? format_->json_middle : tags.middle) + padding) + " " +
                    either(values.others) + " " + lark_literal(padding + std::string(close)));
  }
  return define("parameter", "",
                std::format("{} {} {}", key, either(forms), lark_literal(tags.close.substr(close.size()))));
}

void ParameterRules::add_alternatives(const Json& schema, int depth, Alternatives& alternatives) {
  const Json* reference = member_of(schema, "$ref");
  spend(1 + schema.size() + (reference == nullptr ? 0 : text_of(*reference).size()));
  const ValueTypes types = schema_->types_of(schema);
  if ((types & kStringType) == 0) {
    alternatives.others.push_back(json_value(schema, kAnyType));
    return;
  }
  const auto count = [&schema](const auto& keywords) {
    return std::ranges::count_if(keywords, [&](std::string_view name) { return member_of(schema, name) != nullptr; });
  };
  std::vector<const Json*> parts = list_in(schema, schema.contains("anyOf") ? "anyOf" : "oneOf");
  if (const std::vector<const Json*> all = list_in(schema, "allOf"); all.size() == 1) {
    parts = all;
  } else if (const Json* target = schema_->target_of(schema)) {
    parts = {target};
  }
  if (!parts.empty() && count(kNotOnStrings) == 1 && count(kOwnConstraints) == 0 && depth < kMaxAlternativeDepth) {
    for (const Json* part : parts) {
      add_alternatives(part->is_object() ? *part : empty_object(), depth + 1, alternatives);
    }
    return;
  }
  alternatives.strings.push_back(string_value(schema));
  if (types != kStringType) {
    alternatives.others.push_back(json_value(schema, types & ~kStringType));
  }
}

std::string ParameterRules::string_value(const Json& schema) {
  require_enforced(schema, kNotOnStrings);
  const std::string close = lark_literal(trim(format_->parameter.close));
  const std::string ending = lark_literal(std::string(format_->padding).append(trim(format_->parameter.close)));
  const Json* only = member_of(schema, "const");
  std::vector<std::string> choices;
  for (const Json* choice : only != nullptr ? std::vector{only} : list_in(schema, "enum")) {
    spend(1);
    if (choice->is_string()) {
      choices.push_back(lark_literal(string_of(*choice)));
    }
  }
  if (!choices.empty()) {
    return define("CHOICE", "", either(choices) + " " + ending);
  }
  const std::optional<std::uint32_t> least = length_in(schema, "minLength");
  const std::optional<std::uint32_t> most = length_in(schema, "maxLength");
  if (least || most) {
    return define("text", "[lazy]",
                  std::format("(/(?s:.{{{},{}}})/ & ~(/(?s:.*)/ {} /(?s:.*)/)) {}", least.value_or(0),
                              most ? std::to_string(*most) : "", close, ending));
  }
  if (any_string_.empty()) {
    any_string_ = define("text", "[lazy]", "/(?s:.*)/ " + close);
  }
  return any_string_;
}

// The value is a schema of its own, so it takes along what its references lead to.
std::string ParameterRules::json_value(const Json& schema, ValueTypes types) {
  Json value = schema;
  if (types != kAnyType) {
    Json& names = value["type"] = Json::array();
    for (const auto& [type, name] : kOtherTypeNames) {
      if ((types & type) != 0) {
        names.push_back(name);
      }
    }
  }
  std::set<std::string> entered;
  move_references(value, entered);
  if (!entered.empty()) {
    spend(tool_->parameters.json.size() / 4);  // for the work of copying what is not kept
    Json root = schema_->root();
    move_references(root, entered);
    Json::object_t kept;
    for (auto& [name, member] : root.get_ref<Json::object_t&>()) {
      if (name != "$id" && name != "$schema" && (entered.contains("") || entered.contains(name))) {
        kept.emplace_back(name, std::move(member));
      }
    }
    value["$defs"] = Json::object();
    value["$defs"]["root"] = std::move(kept);
    cost_->add_schema(value);
  }
  return define("value", "", json_rule({.json = text_of(value), .lenient = tool_->parameters.lenient}));
}

void ParameterRules::require_enforced(const Json& schema, std::span<const std::string_view> keywords) const {
  for (const std::string_view keyword : keywords) {
    if (!tool_->parameters.lenient && member_of(schema, keyword) != nullptr) {
      throw ApiError::in_field("tools", std::format("cannot be enforced: this model's format for calls cannot keep to "
                                                    "the `{}` in `{}`; remove it, or turn `strict` off",
                                                    keyword, excerpt(tool_->name)));
    }
  }
}

std::string ParameterRules::define(std::string_view kind, std::string_view attribute, std::string_view body) {
  spend(body.size());
  const auto [rule, is_new] = names_.try_emplace(std::string(body), std::format("{}_{}", kind, names_.size()));
  if (is_new) {
    rules_.append(rule->second).append(attribute).append(": ").append(body).append("\n");
  }
  return rule->second;
}

void ParameterRules::spend(std::size_t bytes) {
  spent_ += bytes;
  if (spent_ > kMaxParameterRuleBytes) {
    throw ApiError::in_field("tools", std::format("is too costly to enforce: with each parameter's references written "
                                                  "out, its grammar has more than {} bytes",
                                                  kMaxParameterRuleBytes));
  }
}

}  // namespace moebius
