#include "frontend/responses/tools.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "frontend/grammar/lark_regex.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr std::size_t kLongestEscapeBytes = 12;  // in JSON: a pair of surrogates

std::optional<std::string> input_in_json(std::string_view arguments) {
  try {
    return RequestFields(*parse_object(arguments)).string("input");
  } catch (const ApiError&) {
    return std::nullopt;
  }
}

std::string qualified(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + "." + name;
}

// The model is shown the grammar, and is held to it as the `pattern` of a strict tool.
void write_input_grammar(JsonWriter& json, const RequestFields& format) {
  const std::string_view syntax = format.required_string("syntax");
  std::string definition(format.required_string("definition"));
  if (syntax == "lark") {
    json.key("description").string("Text that follows this Lark grammar:\n" + definition);
    try {
      definition = lark_as_regex(definition);
    } catch (const Error& error) {
      format.reject("definition", std::string("cannot be enforced: ") + error.what());
    }
  } else if (syntax != "regex") {
    format.reject("syntax", R"(must be "lark" or "regex")");
  }
  json.key("pattern").string("^(?:" + definition + ")$");
}

void write_custom_tool(JsonWriter& json, std::string_view name, const RequestFields& tool) {
  const RequestFields format = tool.object("format");
  const std::string type = format.string("type").value_or("text");
  if (type != "text" && type != "grammar") {
    format.reject("type", R"(must be "text" or "grammar")");
  }
  json.begin_object().key("type").string("function").key("function").begin_object().key("name").string(name);
  json.key("description").string(tool.string("description").value_or(""));
  json.key("parameters").begin_object().key("type").string("object").key("properties").begin_object();
  json.key("input").begin_object().key("type").string("string");
  if (type == "grammar") {
    write_input_grammar(json, format);
  }
  json.end_object().end_object().raw(R"("required":["input"],"additionalProperties":false)").end_object();
  if (type == "grammar") {
    json.key("strict").boolean(true);
  }
  json.end_object().end_object();
}

void add_client_tool(JsonWriter& json, const RequestFields& tool, const std::string& space, ClientTools& tools) {
  const std::string_view type = tool.required_string("type");
  if (type != "function" && type != "custom") {
    tool.reject("type", "is `" + excerpt(type) + "`, and only function and custom tools can be used");
  }
  const ClientTool known{.name = read_tool_name(tool), .space = space, .is_custom = type == "custom"};
  const std::string name = qualified(space, known.name);
  if (!tools.emplace(name, known).second) {
    tool.reject("name", "is also that of an earlier tool");
  }
  if (tools.size() > kMaxTools) {
    throw ApiError::in_field("tools", "may have at most " + std::to_string(kMaxTools) + " in all its namespaces");
  }
  if (known.is_custom) {
    write_custom_tool(json, name, tool);
  } else {
    write_function_tool(json, name, tool, "parameters");
  }
}

void write_chosen_tool(JsonWriter& json, const RequestFields& reference) {
  if (const std::string_view type = reference.required_string("type"); type != "function" && type != "custom") {
    reference.reject("type", "is `" + excerpt(type) + "`, and only function and custom tools can be chosen");
  }
  write_tool_reference(json, name_for_model(reference));
}

void read_response_tool_choice(const RequestFields& fields, Translation& chat) {
  const Json* given = fields.find("tool_choice");
  if (given == nullptr || kind_of(*given) != JsonKind::kObject) {
    chat.copy("tool_choice", fields, "tool_choice");
    return;
  }
  const RequestFields choice = fields.object("tool_choice");
  JsonWriter& json = chat.set("tool_choice", "tool_choice");
  if (choice.required_string("type") != "allowed_tools") {
    write_chosen_tool(json, choice);
    return;
  }
  chat.rename("tool_choice.allowed_tools", "tool_choice");
  json.begin_object().key("type").string("allowed_tools").key("allowed_tools").begin_object();
  json.key("mode").string(choice.string("mode").value_or("auto")).key("tools").begin_array();
  for (const RequestFields& reference : choice.objects("tools", kMaxTools)) {
    write_chosen_tool(json, reference);
  }
  json.end_array().end_object().end_object();
}

}  // namespace

ClientTools read_response_tools(const RequestFields& fields, Translation& chat) {
  ClientTools tools;
  JsonWriter& json = chat.set("tools", "tools").begin_array();
  for (const RequestFields& tool : fields.objects("tools", kMaxTools)) {
    if (tool.required_string("type") != "namespace") {
      add_client_tool(json, tool, "", tools);
      continue;
    }
    const std::string space = read_tool_name(tool);
    for (const RequestFields& member : tool.objects("tools", kMaxTools)) {
      add_client_tool(json, member, space, tools);
    }
  }
  json.end_array();
  read_response_tool_choice(fields, chat);
  return tools;
}

std::string name_for_model(const RequestFields& named) {
  return qualified(named.string("namespace").value_or(""), std::string(named.required_string("name")));
}

std::string arguments_for_input(std::string_view input) {
  std::string arguments;
  JsonWriter(arguments).begin_object().key("input").string(input).end_object();
  return arguments;
}

std::string input_in_arguments(std::string_view arguments) {
  std::optional<std::string> input = input_in_json(arguments);
  for (std::size_t cut = 0; !input && cut < std::min(kLongestEscapeBytes, arguments.size()); ++cut) {
    input = input_in_json(std::string(arguments.substr(0, arguments.size() - cut)) + R"("})");
  }
  return input.value_or(std::string(arguments));
}

}  // namespace moebius
