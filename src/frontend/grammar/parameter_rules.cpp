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

std::optional<std::size_t> length_in(const Json& schema, std::string_view name) {
  const Json* given = member_of(schema, name);
  if (given == nullptr || !given->is_number()) {
    return std::nullopt;
  }
  return static_cast<std::size_t>(std::clamp(number_of(*given), 0.0, 1e9));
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

std::string ParameterRules::add(const Tool& tool, ParameterTypes& types) {
  ParameterSchema schema(tool.parameters.json);
  tool_ = &tool;
  schema_ = &schema;
  types_ = &types;
  types.enforced = true;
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
    sequence.append(" ").append(parameter(name, value)).append(is_required ? "" : "?");
  };
  for (const auto& [name, value] : schema.properties()) {
    if (*value != false) {
      add_parameter(name, *value, required.erase(name) > 0);
    }
  }
  const Json& others = schema.others();
  for (const std::string_view name : required) {
    add_parameter(name, others, true);
  }
  if (sequence.empty() && others != false) {
    sequence = parameter(std::nullopt, others) + "*";
  }
  return sequence;
}

std::string ParameterRules::parameter(std::optional<std::string_view> name, const Json& schema) {
  Alternatives values;
  add_alternatives(schema.is_object() ? schema : empty_object(), 0, values);
  const CallElement& tags = format_->parameter;
  const std::string padding(format_->padding);
  const std::string_view close = trim(tags.close);
  const bool marks_json = !format_->json_middle.empty();
  const ValueTypes rivals = marks_json ? 0 : schema_->types_of(schema) & ~kStringType;
  std::vector<std::string> strings;
  for (const Json* string : values.strings) {
    if (std::string matched = rivals == 0 ? matched_string(*string) : ""; !matched.empty()) {
      strings.push_back(std::move(matched));
      continue;
    }
    require_enforced(*string, kNotOnStrings);
    if (std::string listed = listed_string(*string, rivals); !listed.empty()) {
      strings.push_back(std::move(listed));
      continue;
    }
    const std::optional<std::size_t> most = length_in(*string, "maxLength");
    std::size_t least = length_in(*string, "minLength").value_or(0);
    // The parser reads past a closing tag that comes too early, so no other value may be shorter.
    const bool is_shortest = rivals == 0 || (rivals == kNullType && least <= std::string_view("null").size());
    if (least > 0 && name && values.strings.size() == 1 && is_shortest && least <= most.value_or(least)) {
      types_->least_lengths.emplace(*name, length_before_close(least));
    } else if (std::exchange(least, 0) > 0) {
      refuse_if_strict("minLength");
    }
    strings.push_back(free_string(least, most));
  }
  std::vector<std::string> forms;
  if (!strings.empty()) {
    forms.push_back(lark_literal(std::string(tags.middle) + padding) + " " + either(strings));
  }
  // Where no tag tells them apart, any string already spells every other value.
  if (!values.others.empty() && (marks_json || std::ranges::count(strings, any_string_) == 0)) {
    forms.push_back(lark_literal(std::string(marks_json ? format_->json_middle : tags.middle) + padding) + " " +
                    either(values.others) + " " + lark_literal(padding + std::string(close)));
  }
  const std::string key =
      name ? lark_literal(std::string(tags.open).append(*name)) : lark_literal(tags.open) + " /[A-Za-z0-9_.-]{1,64}/";
  return define("parameter", "", std::format("{} {} {}", key, either(forms), lark_literal(format_->parameter_gap())));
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
  const std::vector<const Json*> all = list_in(schema, "allOf");
  spend(parts.size() + all.size());
  if (all.size() == 1) {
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
  alternatives.strings.push_back(&schema);
  if (types != kStringType) {
    alternatives.others.push_back(json_value(schema, types & ~kStringType));
  }
}

std::string ParameterRules::listed_string(const Json& schema, ValueTypes types) {
  const std::string early_ending = std::string(format_->parameter.close) + "<";
  const Json* only = member_of(schema, "const");
  std::vector<std::string> choices;
  for (const Json* choice : only != nullptr ? std::vector{only} : list_in(schema, "enum")) {
    spend(1);
    if (!choice->is_string()) {
      continue;
    }
    const std::string_view text = string_of(*choice);
    if (!reads_as_string(text, types) ||
        std::format("{}{}<", text, format_->padding).find(early_ending) != std::string::npos) {
      refuse_if_strict(only != nullptr ? "const" : "enum");
    }
    choices.push_back(lark_literal(text));
  }
  const std::string ending = lark_literal(std::string(format_->padding).append(trim(format_->parameter.close)));
  return choices.empty() ? "" : define("CHOICE", "", either(choices) + " " + ending);
}

// The string may not have its closing tag, at which the parser could end it early.
std::string ParameterRules::matched_string(const Json& schema) {
  const Json* given = member_of(schema, "pattern");
  const std::string_view pattern = given != nullptr && given->is_string() ? string_of(*given) : "";
  const auto is_other = [&schema](std::string_view name) {
    return name != "type" && name != "pattern" && member_of(schema, name) != nullptr;
  };
  if (tool_->parameters.lenient || !pattern.starts_with('^') || !pattern.ends_with('$') ||
      std::ranges::any_of(kNotOnStrings, is_other) || std::ranges::any_of(kOwnConstraints, is_other)) {
    return {};
  }
  const std::string_view close = trim(format_->parameter.close);
  return define("MATCH", "",
                std::format("({} & ~(/(?s:.*)/ {} /(?s:.*)/)) {}", lark_pattern(pattern), lark_literal(close),
                            lark_literal(std::string(format_->padding).append(close))));
}

std::size_t ParameterRules::length_before_close(std::size_t least) const {
  return least == 0 ? 0 : least + format_->padding.size();
}

// Counts are cheap for llguidance only as long as nothing is intersected with them.
std::string ParameterRules::free_string(std::size_t least, std::optional<std::size_t> most) {
  const std::string close = lark_literal(trim(format_->parameter.close));
  const auto characters = [&](std::size_t from) {
    return std::format("/(?s:.{{{},{}}})/", from, most ? std::to_string(*most) : "");
  };
  const std::size_t unpadded = length_before_close(least);
  if (most) {
    std::vector<std::string> forms;
    if (unpadded <= *most) {
      forms.push_back(characters(unpadded));
    }
    if (!format_->padding.empty()) {
      forms.push_back(characters(least) + " " + lark_literal(format_->padding));
    }
    return define("text", "[lazy]", either(forms) + " " + close);
  }
  // After a closing tag the string may go on, though not with a tag, so that a misplaced one never becomes a part of
  // it.
  const std::string first = define("text", "[lazy]", characters(unpadded) + " " + close);
  const std::string more = define("text", "[lazy]", R"(/[^<\n](?s:.*)/ )" + close);
  std::string rule = define("string", "", std::format(R"({} ("\n"* {})*)", first, more));
  if (least == 0) {
    any_string_ = rule;
  }
  return rule;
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
    if (member_of(schema, keyword) != nullptr) {
      refuse_if_strict(keyword);
    }
  }
}

void ParameterRules::refuse_if_strict(std::string_view keyword) const {
  if (!tool_->parameters.lenient) {
    throw ApiError::in_field("tools", std::format("cannot be enforced: this model's format for calls cannot keep to "
                                                  "the `{}` in `{}`; remove it, or turn `strict` off",
                                                  keyword, excerpt(tool_->name)));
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
