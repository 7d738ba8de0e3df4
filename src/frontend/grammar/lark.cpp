#include "frontend/grammar/lark.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/grammar/parameter_rules.h"
#include "frontend/json/api_error.h"
#include "frontend/json/json_writer.h"

namespace moebius {
namespace {

// Room for any usual layout. With no bound, a model that would rather say something else writes whitespace for ever.
constexpr std::string_view kJsonWhitespace = R"( |\n[ \t]{0,40})";

[[noreturn]] void refuse_name(std::string_view name) {
  throw ApiError::in_field(
      "tools", "cannot be enforced: this model's format for calls cannot spell the name `" + excerpt(name) + "`");
}

Constraint constraint_on_calls(const ToolUse& use, std::string source) {
  Constraint constraint{.grammar = {.source = std::move(source)}, .calls = use.format};
  for (const Tool& tool : use.tools) {
    constraint.tools.push_back(tool.name);
  }
  return constraint;
}

// What comes before a call's arguments.
std::string call_head(const ToolFormat& format, const std::string& name) {
  const std::string open(format.call.open);
  const std::string middle(format.call.middle);
  if (format.body == CallBody::kJsonCall) {
    return lark_literal(open + lark_literal(name) + middle);
  }
  require_spellable(format.call, name);
  if (format.in_header && (name.size() > kMaxHeaderBytes / 2 || std::ranges::any_of(name, is_whitespace))) {
    refuse_name(name);
  }
  if (format.id_prefix.empty()) {
    return lark_literal(open + name + middle);
  }
  return lark_literal(open + std::string(format.id_prefix) + name + ":") + " /[0-9]{1,6}/ " + lark_literal(middle);
}

// Defines `calls`: all that follows the first opening marker, spaced as the templates space it.
std::string call_rules(const ToolUse& use) {
  const ToolFormat& format = *use.format;
  std::string more_blocks;
  std::string more_calls;
  if (!use.only_one && format.between_blocks) {
    more_blocks = " (" + lark_literal(std::string(*format.between_blocks).append(format.open)) + " block)*";
  } else if (!use.only_one && !format.in_header) {
    more_calls = " (" + lark_literal(format.separator) + " call)*";
  }
  std::string rules = "calls: block" + more_blocks + "\nblock: " + lark_literal(format.lead) + " call" + more_calls +
                      " " + lark_literal(std::string(format.tail).append(format.close)) + "\n";
  ParameterRules parameters(format, *use.cost);
  std::string alternatives;
  for (std::size_t i = 0; i < use.tools.size(); ++i) {
    const Tool& tool = use.tools[i];
    const std::string arguments = "arguments_" + std::to_string(i);
    const std::string body = format.body == CallBody::kParameters ? parameters.add(tool, use.types->at(tool.name))
                                                                  : json_rule(tool.parameters);
    alternatives.append(i == 0 ? "" : " | ").append(call_head(format, tool.name));
    if (!body.empty()) {
      alternatives.append(" ").append(arguments);
      rules.append(arguments).append(": ").append(body).append("\n");
    }
  }
  return rules + parameters.rules() + "call: (" + alternatives + ") " + lark_literal(format.call.close) + "\n";
}

}  // namespace

// Lark's strings are JSON's.
std::string lark_literal(std::string_view text) {
  std::string out;
  JsonWriter(out).string(text);
  return out;
}

// In a schema, \d and \w have only ASCII.
std::string lark_pattern(std::string_view pattern) {
  constexpr auto kRespelled = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"/", "\\/"},
      {"\n", "\\n"},
      {"\\d", "[0-9]"},
      {"\\D", "[^0-9]"},
      {"\\w", "[0-9A-Z_a-z]"},
      {"\\W", "[^0-9A-Z_a-z]"},
  });
  std::string out = "/";
  while (!pattern.empty()) {
    const std::string_view unit = pattern.substr(0, pattern.starts_with('\\') ? 2 : 1);
    const auto found = std::ranges::find_if(kRespelled, [unit](const auto& row) { return row.first == unit; });
    out += found == kRespelled.end() ? unit : found->second;
    pattern.remove_prefix(unit.size());
  }
  return out + "/";
}

// Each schema is a grammar of its own, so that its "$ref"s start from its own root.
std::string json_rule(const Schema& schema) {
  std::string rule = "%json {";
  JsonWriter json(rule);
  if (const std::string_view members = std::string_view(schema.json).substr(1, schema.json.size() - 2);
      !members.empty()) {
    json.raw(members);
  }
  json.key("x-guidance").begin_object().key("lenient").boolean(schema.lenient);
  json.key("coerce_one_of").boolean(schema.lenient);
  if (schema.whitespace == "") {
    json.key("whitespace_flexible").boolean(false);
  } else {
    json.key("whitespace_pattern").string(schema.whitespace.value_or(std::string(kJsonWhitespace)));
  }
  json.end_object().end_object();
  return rule;
}

void require_spellable(const CallElement& element, std::string_view word) {
  if (trim(word) != word || std::ranges::any_of(word, [&](char byte) { return element.ends_word(byte); })) {
    refuse_name(word);
  }
}

Constraint json_answer(const Schema& schema) { return {.grammar = {.source = "start: " + json_rule(schema)}}; }

// As one terminal, because the lexer copes with far more alternatives than the parser.
Constraint one_of(std::span<const std::string> choices) {
  std::string source = "start: CHOICE\nCHOICE: ";
  std::string_view separator;
  for (const std::string& choice : choices) {
    source.append(std::exchange(separator, " | ")).append(lark_literal(choice));
  }
  return {.grammar = {.source = std::move(source)}};
}

Constraint tool_calls(const ToolUse& use, const std::optional<Schema>& otherwise) {
  const std::string answer = otherwise ? " | answer\nanswer: " + json_rule(*otherwise) : "";
  Constraint constraint =
      constraint_on_calls(use, "start: " + lark_literal(use.format->open) + " calls" + answer + "\n" + call_rules(use));
  constraint.needs_calls = !otherwise;
  return constraint;
}

Constraint tool_calls_if_any(const ToolUse& use) {
  Constraint constraint = constraint_on_calls(use, "start: calls\n" + call_rules(use));
  constraint.trigger = use.format;
  return constraint;
}

Constraint no_calls_in_headers(const ToolFormat& format) {
  return {.grammar = {Grammar::Notation::kRegex, "(?s:.*)"}, .trigger = &format};
}

}  // namespace moebius
