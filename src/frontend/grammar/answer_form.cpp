#include "frontend/grammar/answer_form.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "frontend/grammar/lark.h"
#include "frontend/grammar/parameter_schema.h"
#include "frontend/grammar/schema_literals.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"
#include "text/gbnf.h"

namespace moebius {
namespace {

constexpr std::string_view kAnyObject = R"({"type":"object"})";
constexpr std::string_view kNoParameters = R"({"type":"object","additionalProperties":false})";

enum class Kind : std::uint8_t { kSchema, kRegex, kChoice, kGrammar };

struct Spelling {
  bool nested;  // in "structured_outputs"
  std::string_view name;
  Kind kind;
};

// vLLM's, its older ones, and SGLang's.
constexpr auto kSpellings = std::to_array<Spelling>({
    {true, "json", Kind::kSchema},
    {true, "regex", Kind::kRegex},
    {true, "choice", Kind::kChoice},
    {true, "grammar", Kind::kGrammar},
    {false, "guided_json", Kind::kSchema},
    {false, "guided_regex", Kind::kRegex},
    {false, "guided_choice", Kind::kChoice},
    {false, "guided_grammar", Kind::kGrammar},
    {false, "json_schema", Kind::kSchema},
    {false, "regex", Kind::kRegex},
    {false, "ebnf", Kind::kGrammar},
});

// What the answer's text must be.
struct AskedFormat {
  std::string field;
  std::optional<Schema> schema;
  Constraint other;  // if it is not JSON
};

void require_size(const RequestFields& fields, std::string_view name, std::size_t bytes, std::size_t most) {
  if (bytes > most) {
    fields.reject(name, "has " + std::to_string(bytes) + " bytes, and may have " + std::to_string(most));
  }
}

// As llguidance is to have it.
std::string enforced_text(const RequestFields& schema, GrammarCost& cost) {
  std::string text = with_literals_gathered(schema.json());
  cost.add_schema(*parse_object(text));
  return text;
}

// An object, or a string that holds one.
Schema read_schema(const RequestFields& fields, std::string_view name, GrammarCost& cost) {
  const Json& given = fields.require(name);
  const std::string path = fields.path_of(name);
  const auto parsed =
      kind_of(given) == JsonKind::kString ? parse_object(string_of(given), "`" + path + "`", path) : nullptr;
  const RequestFields object(parsed ? *parsed : given, path);
  require_size(fields, name, text_of(object.json()).size(), kMaxSchemaBytes);
  return {.json = enforced_text(object, cost)};
}

Constraint read_choices(const RequestFields& fields, std::string_view name) {
  const std::vector<std::string> choices = fields.strings(name, kMaxAnswerChoices);
  if (choices.empty()) {
    fields.reject(name, "must have at least one choice");
  }
  std::size_t bytes = 0;
  for (const std::string& choice : choices) {
    bytes += choice.size();
  }
  require_size(fields, name, bytes, kMaxSchemaBytes);
  return one_of(choices);
}

std::string read_lark(const RequestFields& fields, std::string_view name) {
  const std::string_view source = fields.required_string(name);
  require_size(fields, name, source.size(), kMaxGrammarBytes);
  try {
    return is_gbnf(source) ? gbnf_to_lark(source) : std::string(source);
  } catch (const Error& error) {
    fields.reject(name, "is not valid GBNF: " + excerpt(error.what()));
  }
}

AskedFormat read_format(const RequestFields& fields, std::string_view name, Kind kind, GrammarCost& cost) {
  AskedFormat format{.field = fields.path_of(name)};
  if (kind == Kind::kSchema) {
    format.schema = read_schema(fields, name, cost);
  } else if (kind == Kind::kChoice) {
    format.other = read_choices(fields, name);
  } else if (kind == Kind::kRegex) {
    format.other.grammar = {Grammar::Notation::kRegex, std::string(fields.required_string(name))};
    cost.add_regex(format.other.grammar.source.size());
  } else {
    format.other.grammar = {Grammar::Notation::kLark, read_lark(fields, name)};
    cost.add_lark(format.other.grammar.source, format.field);
  }
  return format;
}

std::optional<Schema> read_response_format(const RequestFields& fields, GrammarCost& cost) {
  const RequestFields format = fields.object("response_format");
  const std::string_view type = size_of(format.json()) == 0 ? "text" : format.required_string("type");
  if (type == "text") {
    return std::nullopt;
  }
  if (type == "json_object") {
    return Schema{.json = std::string(kAnyObject)};
  }
  if (type != "json_schema") {
    format.reject("type", R"(must be "text", "json_object" or "json_schema")");
  }
  const RequestFields described = format.object("json_schema");
  Schema schema = read_schema(described, "schema", cost);
  schema.lenient = !described.flag("strict");
  return schema;
}

std::optional<std::string> read_whitespace(const RequestFields& fields, const RequestFields& structured) {
  if (structured.flag("disable_any_whitespace")) {
    return "";
  }
  const std::optional<std::string> pattern = structured.string("whitespace_pattern");
  return pattern ? pattern : fields.string("guided_whitespace_pattern");
}

std::optional<AskedFormat> read_only_format(const RequestFields& fields, GrammarCost& cost) {
  const RequestFields structured = fields.object("structured_outputs");
  if (structured.flag("disable_additional_properties")) {
    structured.reject("disable_additional_properties", "is not supported: say so in the schema");
  }
  if (structured.find("structural_tag") != nullptr) {
    structured.reject("structural_tag", "is not supported: use `tools` with `strict`");
  }
  std::vector<AskedFormat> formats;
  if (std::optional<Schema> schema = read_response_format(fields, cost)) {
    formats.push_back({.field = "response_format", .schema = std::move(schema)});
  }
  if (structured.flag("json_object")) {
    formats.push_back({.field = structured.path_of("json_object"), .schema = Schema{.json = std::string(kAnyObject)}});
  }
  for (const auto& [nested, name, kind] : kSpellings) {
    if (const RequestFields& holder = nested ? structured : fields; holder.find(name) != nullptr) {
      formats.push_back(read_format(holder, name, kind, cost));
    }
  }
  if (formats.empty()) {
    return std::nullopt;
  }
  if (formats.size() > 1) {
    fields.reject(formats[1].field, "cannot be combined with `" + formats[0].field + "`");
  }
  if (formats[0].schema) {
    formats[0].schema->whitespace = read_whitespace(fields, structured);
    cost.add_regex(formats[0].schema->whitespace.value_or("").size());
  }
  return std::move(formats[0]);
}

Tool read_tool(const RequestFields& tool, GrammarCost& cost) {
  if (tool.string("type").value_or("function") != "function") {
    tool.reject("type", "must be \"function\"");
  }
  const RequestFields function(tool.require("function"), tool.path_of("function"));
  const std::string_view name = function.required_string("name");
  if (name.empty()) {
    function.reject("name", "cannot be empty");
  }
  const RequestFields parameters = function.object("parameters");
  std::string json = size_of(parameters.json()) == 0 ? std::string(kNoParameters) : enforced_text(parameters, cost);
  if (size_of(parameters.json()) > 0 && member_of(parameters.json(), "type") == nullptr) {
    json.insert(1, R"("type":"object",)");
  }
  return {std::string(name), {.json = std::move(json), .lenient = !function.flag("strict")}};
}

std::vector<Tool> read_tools(const RequestFields& fields, GrammarCost& cost) {
  const std::vector<RequestFields> given = fields.objects("tools", kMaxTools);
  std::size_t bytes = 0;
  for (const RequestFields& tool : given) {
    bytes += text_of(tool.json()).size();
  }
  require_size(fields, "tools", bytes, kMaxSchemaBytes);
  std::vector<Tool> tools;
  tools.reserve(given.size());
  for (const RequestFields& tool : given) {
    tools.push_back(read_tool(tool, cost));
  }
  return tools;
}

std::shared_ptr<ToolTypes> types_of_tools(const std::vector<Tool>& tools) {
  auto types = std::make_shared<ToolTypes>();
  for (const Tool& tool : tools) {
    types->emplace(tool.name, ParameterSchema(tool.parameters.json).types());
  }
  return types;
}

enum class ToolChoice : std::uint8_t { kNone, kAuto, kRequired, kNamed };

// Leaves in `tools` those that `allowed` names.
ToolChoice read_allowed_tools(const RequestFields& allowed, std::vector<Tool>& tools) {
  const std::string mode = allowed.string("mode").value_or("auto");
  if (mode != "auto" && mode != "required") {
    allowed.reject("mode", R"(must be "auto" or "required")");
  }
  std::set<std::string_view> names;
  for (const RequestFields& reference : allowed.objects("tools", kMaxTools)) {
    const std::string_view name = reference.object("function").required_string("name");
    if (std::ranges::find(tools, name, &Tool::name) == tools.end()) {
      allowed.reject("tools", "names `" + excerpt(name) + "`, which is not among `tools`");
    }
    names.insert(name);
  }
  if (mode == "required" && names.empty()) {
    allowed.reject("tools", "must name a tool, if one is required");
  }
  std::erase_if(tools, [&names](const Tool& tool) { return !names.contains(tool.name); });
  return names.empty() ? ToolChoice::kNone : mode == "auto" ? ToolChoice::kAuto : ToolChoice::kRequired;
}

// Leaves in `tools` those that may be called.
ToolChoice read_tool_choice(const RequestFields& fields, std::vector<Tool>& tools) {
  const Json* given = fields.find("tool_choice");
  if (given != nullptr && kind_of(*given) == JsonKind::kObject) {
    const RequestFields named = fields.object("tool_choice");
    if (named.string("type") == "allowed_tools") {
      return read_allowed_tools(RequestFields(named.require("allowed_tools"), named.path_of("allowed_tools")), tools);
    }
    if (named.string("type").value_or("function") != "function") {
      named.reject("type", R"(must be "function" or "allowed_tools")");
    }
    const std::string_view name = named.object("function").required_string("name");
    std::erase_if(tools, [name](const Tool& tool) { return tool.name != name; });
    if (tools.empty()) {
      fields.reject("tool_choice", "names `" + excerpt(name) + "`, which is not among `tools`");
    }
    return ToolChoice::kNamed;
  }
  const std::string word = fields.string("tool_choice").value_or("auto");
  if (word != "none" && word != "auto" && word != "required") {
    fields.reject("tool_choice", R"(must be "none", "auto", "required" or a function)");
  }
  if (word == "required" && tools.empty()) {
    fields.reject("tool_choice", "needs `tools`");
  }
  return word == "none" || tools.empty() ? ToolChoice::kNone
         : word == "auto"                ? ToolChoice::kAuto
                                         : ToolChoice::kRequired;
}

}  // namespace

AnswerForm read_answer_form(const RequestFields& fields, const ServedModel& model) {
  GrammarCost cost;
  const std::optional<AskedFormat> format = read_only_format(fields, cost);
  if (format) {
    cost.check(format->field);
  }
  const GrammarCost format_cost = cost;
  std::vector<Tool> tools = read_tools(fields, cost);
  const std::size_t offered = tools.size();
  const ToolChoice choice = read_tool_choice(fields, tools);
  AnswerForm form{.named_tool = choice == ToolChoice::kNamed};

  if (choice == ToolChoice::kNone) {
    form.forbids_calls = offered > 0;
    if (format) {
      form.field = format->field;
      form.constraint = format->schema ? json_answer(*format->schema) : format->other;
      form.estimate = format_cost.estimate(form.constraint->grammar.source.size());
    } else if (form.forbids_calls && model.syntax.tools != nullptr && model.syntax.tools->in_header) {
      form.field = "tool_choice";
      form.constraint = no_calls_in_headers(*model.syntax.tools);
    }
    return form;
  }

  form.calls = model.syntax.tools;
  if (form.calls == nullptr) {
    fields.reject("tools", "cannot be called: this model's format for tool calls is not one that the server knows");
  }
  form.only_one_call = !fields.flag("parallel_tool_calls", true) || form.named_tool;
  const auto types = form.calls->body == CallBody::kParameters ? types_of_tools(tools) : nullptr;
  form.types = types;
  form.field = "tools";
  const bool is_auto = choice == ToolChoice::kAuto;
  if (is_auto && format && !format->schema) {
    fields.reject(format->field, "cannot be combined with `tools`");
  }
  if (is_auto && !format && tools.size() == offered &&
      std::ranges::all_of(tools, [](const Tool& tool) { return tool.parameters.lenient; })) {
    return form;
  }
  cost.check("tools");
  const ToolUse use{form.calls, tools, form.only_one_call, &cost, types.get()};
  if (!is_auto) {
    form.constraint = tool_calls(use);
  } else if (format) {
    form.field = format->field;
    form.constraint = tool_calls(use, format->schema);
  } else {
    form.constraint = tool_calls_if_any(use);
  }
  cost.check("tools");  // with the copies that the grammar has made
  form.estimate = cost.estimate(form.constraint->grammar.source.size());
  return form;
}

}  // namespace moebius
