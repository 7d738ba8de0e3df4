#include "frontend/grammar/lark.h"

#include <utility>

#include "frontend/json/json_writer.h"

namespace moebius {
namespace {

// Room for any usual layout. With no bound, a model that would rather say something else writes whitespace for ever.
constexpr std::string_view kJsonWhitespace = R"( |\n[ \t]{0,40})";

// Lark's strings are JSON's.
std::string literal(std::string_view text) {
  std::string out;
  JsonWriter(out).string(text);
  return out;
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

// Defines `calls`: all that follows the first opening marker, spaced as the templates space it.
std::string call_rules(const ToolUse& use) {
  const ToolFormat& format = *use.format;
  std::string rules;
  if (format.close.empty()) {
    rules = std::string(R"(calls: "[" call )") + (use.only_one ? "" : R"((", " call)* )") + R"("]")";
  } else {
    const std::string more = " (" + literal("\n" + std::string(format.open)) + " closed)*";
    rules = "calls: closed" + (use.only_one ? "" : more) + "\n";
    rules += R"(closed: "\n" call )" + literal("\n" + std::string(format.close));
  }
  std::string alternatives;
  for (std::size_t i = 0; i < use.tools.size(); ++i) {
    const std::string arguments = "arguments_" + std::to_string(i);
    const std::string head = R"({"name": )" + literal(use.tools[i].name) + R"(, "arguments": )";
    alternatives.append(i == 0 ? "" : " | ").append(literal(head)).append(" ").append(arguments);
    rules.append("\n").append(arguments).append(": ").append(json_rule(use.tools[i].parameters));
  }
  return rules + "\ncall: (" + alternatives + ") \"}\"\n";
}

}  // namespace

Constraint json_answer(const Schema& schema) { return {.grammar = {.source = "start: " + json_rule(schema)}}; }

// As one terminal, because the lexer copes with far more alternatives than the parser.
Constraint one_of(std::span<const std::string> choices) {
  std::string source = "start: CHOICE\nCHOICE: ";
  std::string_view separator;
  for (const std::string& choice : choices) {
    source.append(std::exchange(separator, " | ")).append(literal(choice));
  }
  return {.grammar = {.source = std::move(source)}};
}

Constraint tool_calls(const ToolUse& use, const std::optional<Schema>& otherwise) {
  const std::string answer = otherwise ? " | answer\nanswer: " + json_rule(*otherwise) : "";
  return {.grammar = {.source = "start: " + literal(use.format->open) + " calls" + answer + "\n" + call_rules(use)},
          .calls = use.format};
}

Constraint tool_calls_if_any(const ToolUse& use) {
  return {.grammar = {.source = "start: calls\n" + call_rules(use)}, .trigger = use.format, .calls = use.format};
}

}  // namespace moebius
