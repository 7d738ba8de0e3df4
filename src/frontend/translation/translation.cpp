#include "frontend/translation/translation.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/request_builder.h"
#include "frontend/generation/sampling_fields.h"

namespace moebius {
namespace {

// Only a chat's reply has a place for what these ask.
constexpr auto kNotInTranslations = std::to_array<Unsupported>(
    {{"n", "1"}, {"prompt_logprobs"}, {"return_token_ids", "false"}, {"return_layout", "false"}});

}  // namespace

Translation::Translation(const RequestFields& request, std::initializer_list<std::string_view> own,
                         std::string messages_field) {
  refuse(request, kNotInTranslations, " on this route");
  for (const auto& [name, value] : members_of(request.json())) {
    if (std::ranges::find(own, name) == own.end()) {
      json_.key(name).raw(text_of(*value));
    }
  }
  rename("messages", std::move(messages_field));
}

// Of two members with one name, the later counts.
JsonWriter& Translation::set(std::string_view name, std::string source) {
  rename(name, std::move(source));
  return json_.key(name);
}

void Translation::copy(std::string_view name, const RequestFields& from, std::string_view source) {
  if (const Json* value = from.find(source)) {
    set(name, from.path_of(source)).raw(text_of(*value));
  }
}

void Translation::rename(std::string_view path, std::string source) { names_.push_back({path, std::move(source)}); }

ParsedChat Translation::read(const ServedModel& model, int max_model_len) const {
  try {
    ParsedChat chat =
        read_chat(RequestFields(*parse()), model, max_model_len, {.holds_streams = true, .cuts_to_fit = true});
    chat.request.prompt_field = source_of(chat.request.prompt_field);
    if (chat.request.constraint) {
      chat.request.constraint->field = source_of(chat.request.constraint->field);
    }
    return chat;
  } catch (const ApiError& error) {
    throw renamed(error);
  }
}

std::size_t Translation::count_tokens(const ServedModel& model) const {
  try {
    const auto json = parse();
    const RequestFields fields(*json);
    check_model_name(fields, model);
    return read_chat_prompt(fields, model, std::nullopt).tokens.size();
  } catch (const ApiError& error) {
    throw renamed(error);
  }
}

std::shared_ptr<const Json> Translation::parse() const {
  std::string text;
  JsonWriter json(text);
  conversation_.write(json.begin_object().raw(members_).key("messages"));
  json.end_object();
  return parse_object(text, "the request, rewritten as a chat,");
}

std::string Translation::source_of(std::string_view path) const {
  for (const auto& [in_chat, source] : std::views::reverse(names_)) {
    if (path == in_chat || (path.starts_with(in_chat) && path.find_first_of(".[", in_chat.size()) == in_chat.size())) {
      return source + std::string(path.substr(in_chat.size()));
    }
  }
  return std::string(path);
}

// A message has the names of fields between backticks.
ApiError Translation::renamed(const ApiError& error) const {
  std::string message;
  std::size_t piece_index = 0;
  for (const auto piece : std::views::split(std::string_view(error.what()), '`')) {
    const std::string_view text(piece.begin(), piece.end());
    message.append(piece_index == 0 ? "" : "`").append(piece_index % 2 == 1 ? source_of(text) : std::string(text));
    ++piece_index;
  }
  return {error.status(), message, source_of(error.field()), error.code()};
}

void write_function_tool(JsonWriter& json, std::string_view name, const RequestFields& tool,
                         std::string_view schema_field) {
  json.begin_object().key("type").string("function").key("function").begin_object().key("name").string(name);
  if (const auto description = tool.string("description")) {
    json.key("description").string(*description);
  }
  if (tool.find(schema_field) != nullptr) {
    json.key("parameters").raw(text_of(tool.object(schema_field).json()));
  }
  if (tool.flag("strict")) {
    json.key("strict").boolean(true);
  }
  json.end_object().end_object();
}

void write_tool_reference(JsonWriter& json, std::string_view name) {
  json.begin_object().key("type").string("function");
  json.key("function").begin_object().key("name").string(name).end_object().end_object();
}

std::string read_tool_name(const RequestFields& tool) {
  if (tool.required_string("name").empty()) {
    tool.reject("name", "cannot be empty");
  }
  return *read_name(tool, "name");
}

}  // namespace moebius
