#include "frontend/responses/request.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "frontend/generation/prompt_reader.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/request_limits.h"
#include "frontend/responses/ids.h"
#include "frontend/responses/input.h"
#include "frontend/responses/reply.h"
#include "frontend/responses/tools.h"
#include "frontend/translation/translation.h"

namespace moebius {
namespace {

constexpr auto kNotInResponses = std::to_array<Unsupported>(
    {{"background", "false"}, {"conversation"}, {"prompt"}, {"context_management", "[]"}, {"moderation"}});

// A response repeats these fields of its request. Each has the JSON of its default.
constexpr auto kRepeated = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"previous_response_id", "null"},
    {"reasoning", R"({"effort":null,"summary":null})"},
    {"text", R"({"format":{"type":"text"}})"},
    {"tool_choice", R"("auto")"},
    {"tools", "[]"},
    {"top_logprobs", "0"},
    {"truncation", R"("disabled")"},
});

bool asks_to_include(const RequestFields& fields, std::string_view what) {
  return std::ranges::count(fields.strings("include", kMaxMessages), what) > 0;
}

void read_text_settings(const RequestFields& text, Translation& chat) {
  chat.copy("verbosity", text, "verbosity");
  if (text.find("format") != nullptr) {
    const RequestFields format = text.object("format");
    JsonWriter& json = chat.set("response_format", "text.format");
    json.begin_object().key("type").string(format.required_string("type"));
    json.key("json_schema").raw(text_of(format.json())).end_object();
    chat.rename("response_format.json_schema", "text.format");
  }
}

// The chat's reader knows `reasoning.effort` itself.
struct ResponseTranslation {
  ResponseTranslation(const RequestFields& fields, ResponseStore& store, std::string_view key)
      : chat(fields, {"input", "instructions", "tools", "tool_choice", "text", "metadata"}, "input") {
    refuse(fields, kNotInResponses);
    if (const auto instructions = fields.string("instructions"); instructions && !instructions->empty()) {
      chat.conversation().add_text("system", *instructions);
    }
    items = read_response_input(fields, store, key, id, chat.conversation());
    tools = read_response_tools(fields, chat);
    read_text_settings(fields.object("text"), chat);
    chat.copy("max_completion_tokens", fields, "max_output_tokens");
    chat.rename("max_tokens", "max_output_tokens");
    const bool logprobs = asks_to_include(fields, "message.output_text.logprobs");
    chat.set("logprobs", "include").boolean(logprobs || fields.integer("top_logprobs", 0, kMaxTopLogprobs) > 0);
  }

  std::string id = fresh_response_id();
  Translation chat;
  ConversationItems items;
  ClientTools tools;
};

// With `truncation: "auto"`, it gives up the oldest turns until the prompt leaves room for a reply, as far as it can.
ParsedChat read_fitting_chat(const RequestFields& fields, Translation& translation, const ServedModel& model,
                             int max_model_len) {
  const std::string truncation = fields.string("truncation").value_or("disabled");
  if (truncation != "auto" && truncation != "disabled") {
    fields.reject("truncation", R"(must be "auto" or "disabled")");
  }
  const std::optional<int> limit = read_reply_limit(fields, "max_output_tokens", 1, max_model_len);
  const int room = std::min(limit.value_or(max_model_len), max_model_len / 8);
  while (true) {
    try {
      ParsedChat chat = translation.read(model, max_model_len);
      if (truncation != "auto" || std::ssize(chat.prompt) + room <= max_model_len ||
          !translation.conversation().drop_oldest_turns()) {
        return chat;
      }
    } catch (const ApiError& error) {
      if (truncation != "auto" || !error.is_beyond_context() || !translation.conversation().drop_oldest_turns()) {
        throw;
      }
    }
  }
}

std::string repeated_members(const RequestFields& fields, const Sampling& sampling) {
  for (const std::string_view name : {"metadata", "reasoning"}) {
    std::ignore = fields.object(name);  // nothing else checks that it is one
  }
  std::string members;
  JsonWriter json(members);
  for (const auto& [name, otherwise] : kRepeated) {
    const Json* given = fields.find(name);
    json.key(name).raw(given == nullptr ? std::string(otherwise) : text_of(*given));
  }
  json.key("temperature").number(sampling.temperature).key("top_p").number(sampling.top_p);
  return members;
}

}  // namespace

GenerationRequest read_response_request(std::string_view body, const ServedModel& model, int max_model_len,
                                        ResponseStore& store, std::string_view key) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  ResponseTranslation translation(fields, store, key);
  ParsedChat chat = read_fitting_chat(fields, translation.chat, model, max_model_len);
  const bool stores = fields.flag("store", true) && store.is_enabled();
  ResponseOptions options{.id = translation.id,
                          .repeated_members = repeated_members(fields, chat.request.requests.front().sampling),
                          .tools = std::move(translation.tools),
                          .wraps_reasoning = asks_to_include(fields, "reasoning.encrypted_content"),
                          .store = stores ? &store : nullptr,
                          .key = std::string(key),
                          .items = stores ? std::move(translation.items) : ConversationItems()};
  chat.request.kept_bytes = options.repeated_members.size() + bytes_of_items(options.items);
  chat.request.format = make_response_format(model, chat, std::move(options));
  return std::move(chat.request);
}

std::string count_response_tokens_json(std::string_view body, const ServedModel& model, ResponseStore& store,
                                       std::string_view key) {
  const auto json = parse_object(body);
  const ResponseTranslation translation(RequestFields(*json), store, key);
  std::string out;
  JsonWriter reply(out);
  reply.begin_object().key("object").string("response.input_tokens");
  reply.key("input_tokens").number(translation.chat.count_tokens(model)).end_object();
  return out;
}

}  // namespace moebius
