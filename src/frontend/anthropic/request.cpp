#include "frontend/anthropic/request.h"

#include <array>
#include <memory>
#include <utility>

#include "frontend/anthropic/reply.h"
#include "frontend/generation/sampling_fields.h"
#include "frontend/json/request_limits.h"
#include "frontend/translation/translation.h"

namespace moebius {
namespace {

constexpr auto kNotInMessages = std::to_array<Unsupported>({{"container"}, {"compaction"}, {"mcp_servers", "[]"}});

// Claude Code begins its system prompt with such a line. It differs in every request, so nothing after it would ever be
// found in the prefix cache.
constexpr std::string_view kBillingLine = "x-anthropic-billing-header:";

void read_system_prompt(const RequestFields& fields, Conversation& conversation) {
  std::string text = read_text_parts(fields, "system");
  if (text.starts_with(kBillingLine)) {
    text.erase(0, text.find_first_not_of('\n', text.find('\n')));
  }
  if (!text.empty()) {
    conversation.add_text("system", text);
  }
}

std::string read_document(const RequestFields& block) {
  const RequestFields source = block.object("source");
  const std::string_view type = source.required_string("type");
  if (type != "text" && type != "content") {
    source.reject("type", "is `" + excerpt(type) + "`, and this model reads only text");
  }
  std::string text;
  for (const std::string_view name : {"title", "context"}) {
    const std::optional<std::string> line = block.string(name);
    text += line ? *line + "\n" : "";
  }
  return text + read_text_parts(source, type == "text" ? "data" : "content");
}

// Templates have no other way to show that a tool failed.
std::string read_tool_result(const RequestFields& block) {
  std::string text = block.flag("is_error") ? "Error: " : "";
  if (const Json* content = block.find("content"); content == nullptr || kind_of(*content) != JsonKind::kList) {
    return text + read_text_parts(block, "content");
  }
  std::string_view separator;
  for (const RequestFields& part : block.objects("content", kMaxMessages)) {
    text.append(std::exchange(separator, "\n"));
    text.append(part.required_string("type") == "document" ? read_document(part) : std::string(read_text_part(part)));
  }
  return text;
}

void read_block(const RequestFields& block, std::string_view role, Conversation& conversation) {
  const std::string_view type = block.required_string("type");
  const auto require_role = [&](std::string_view needed) {
    if (role != needed) {
      block.reject("type", "is `" + std::string(type) + "`, which belongs in the " + std::string(needed) + "'s turn");
    }
  };
  if (type == "text") {
    conversation.add_text(role, block.required_string("text"), true);
  } else if (type == "document") {
    conversation.add_text(role, read_document(block), true);
  } else if (type == "thinking") {
    require_role("assistant");
    const std::string text = block.string("thinking").value_or("");
    conversation.add_reasoning(text.empty() ? unwrap_reasoning(block.string("signature").value_or("")) : text);
  } else if (type == "tool_use") {
    require_role("assistant");
    const std::string_view id = block.required_string("id");
    const std::string_view name = block.required_string("name");
    conversation.add_call(id, name, text_of(block.object("input").json()));
  } else if (type == "tool_result") {
    require_role("user");
    const std::string_view id = block.required_string("tool_use_id");
    conversation.add_result(id, read_tool_result(block));
  } else if (type != "redacted_thinking") {
    block.reject("type", "is `" + excerpt(type) + "`, and this model reads only text, thinking and the client's tools");
  }
}

void read_turns(const RequestFields& fields, Translation& chat) {
  const std::vector<RequestFields> messages = fields.objects("messages", kMaxMessages);
  if (messages.empty()) {
    fields.reject("messages", "must be a list of at least one message");
  }
  for (const RequestFields& message : messages) {
    const std::string_view role = message.required_string("role");
    if (role != "user" && role != "assistant" && role != "system") {
      message.reject("role", R"(must be "user", "assistant" or "system")");
    }
    if (kind_of(message.require("content")) != JsonKind::kList) {
      chat.conversation().add_text(role, read_text_parts(message, "content"), true);
      continue;
    }
    for (const RequestFields& block : message.objects("content", kMaxMessages)) {
      read_block(block, role, chat.conversation());
    }
  }
  if (chat.conversation().ends_with_answer()) {
    chat.set("continue_final_message", messages.back().path_of("content")).boolean(true);
  }
}

void read_client_tools(const RequestFields& fields, Translation& chat) {
  JsonWriter& json = chat.set("tools", "tools").begin_array();
  for (const RequestFields& tool : fields.objects("tools", kMaxTools)) {
    if (const std::string type = tool.string("type").value_or("custom"); type != "custom") {
      tool.reject("type", "is `" + excerpt(type) + "`, and only tools with an `input_schema` of their own can be used");
    }
    write_function_tool(json, read_tool_name(tool), tool, "input_schema");
  }
  json.end_array();
}

void read_tool_use(const RequestFields& fields, Translation& chat) {
  if (fields.find("tool_choice") == nullptr) {
    return;
  }
  const RequestFields choice = fields.object("tool_choice");
  const std::string_view type = choice.required_string("type");
  JsonWriter& json = chat.set("tool_choice", "tool_choice");
  if (type == "tool") {
    write_tool_reference(json, choice.required_string("name"));
  } else if (type == "auto" || type == "none" || type == "any") {
    json.string(type == "any" ? "required" : type);
  } else {
    choice.reject("type", R"(must be "auto", "any", "tool" or "none")");
  }
  json.key("parallel_tool_calls").boolean(!choice.flag("disable_parallel_tool_use"));
}

// The chat's reader knows `thinking.type` itself.
void read_thinking(const RequestFields& fields, Translation& chat) {
  const RequestFields thinking = fields.object("thinking");
  const std::string_view type = fields.find("thinking") == nullptr ? "adaptive" : thinking.required_string("type");
  if (type != "enabled" && type != "adaptive" && type != "between_tools" && type != "disabled") {
    thinking.reject("type", R"(must be "enabled", "adaptive", "between_tools" or "disabled")");
  }
  chat.copy("thinking_token_budget", thinking, "budget_tokens");
  if (const auto effort = fields.object("output_config").string("effort"); effort && type != "disabled") {
    chat.set("reasoning", "output_config").begin_object().key("effort").string(*effort).end_object();
  }
}

// `output_format` is its name in the beta API.
void read_output_format(const RequestFields& fields, Translation& chat) {
  const bool is_beta = fields.find("output_format") != nullptr;
  const RequestFields holder = is_beta ? fields : fields.object("output_config");
  const std::string_view name = is_beta ? "output_format" : "format";
  if (holder.find(name) == nullptr) {
    return;
  }
  const RequestFields format = holder.object(name);
  if (format.required_string("type") != "json_schema") {
    format.reject("type", R"(must be "json_schema")");
  }
  JsonWriter& json = chat.set("response_format", holder.path_of(name));
  json.begin_object().key("type").string("json_schema").key("json_schema").begin_object();
  json.key("schema").raw(text_of(format.require("schema"))).key("strict").boolean(true).end_object().end_object();
  chat.rename("response_format.json_schema", holder.path_of(name));
}

std::unique_ptr<Translation> translate_messages(const RequestFields& fields) {
  refuse(fields, kNotInMessages);
  // Anthropic's own tool loop asks for one. Given this code, it sends whole conversations instead.
  if (fields.find("thread") != nullptr) {
    throw ApiError(HttpStatus::kBadRequest, "`thread` is not supported: send the whole conversation", "thread",
                   "thread_unsupported_request");
  }
  const auto own = std::initializer_list<std::string_view>{"messages", "system", "tools", "tool_choice", "logprobs"};
  auto chat = std::make_unique<Translation>(fields, own, "messages");
  read_system_prompt(fields, chat->conversation());
  read_turns(fields, *chat);
  read_client_tools(fields, *chat);
  read_tool_use(fields, *chat);
  read_thinking(fields, *chat);
  read_output_format(fields, *chat);
  chat->copy("stop", fields, "stop_sequences");
  return chat;
}

}  // namespace

GenerationRequest read_messages_request(std::string_view body, const ServedModel& model, int max_model_len) {
  const auto json = parse_object(body);
  const RequestFields fields(*json);
  if (fields.find("max_tokens") == nullptr) {
    fields.reject("max_tokens", "is required");
  }
  ParsedChat chat = translate_messages(fields)->read(model, max_model_len);
  const bool omits_thinking = fields.object("thinking").string("display") == "omitted";
  chat.request.format = make_message_format(model, chat, omits_thinking);
  return std::move(chat.request);
}

std::string count_message_tokens_json(std::string_view body, const ServedModel& model) {
  const auto json = parse_object(body);
  const std::size_t tokens = translate_messages(RequestFields(*json))->count_tokens(model);
  std::string out;
  JsonWriter(out).begin_object().key("input_tokens").number(tokens).end_object();
  return out;
}

}  // namespace moebius
