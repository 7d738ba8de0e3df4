#include "frontend/generation/chat_messages.h"

#include <algorithm>
#include <format>
#include <optional>
#include <vector>

#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

// Templates drop the roles and fields that they do not know, in silence. To learn whether one knows a form, it is given
// a message that has this word there and nowhere else.
constexpr std::string_view kProbeWord = "PROBED";
constexpr std::string_view kThinkingProbe = R"({"role":"assistant","content":"a","thinking":"PROBED"})";
constexpr std::string_view kReasoningProbe = R"({"role":"assistant","content":"a","reasoning_content":"PROBED"})";
constexpr std::string_view kRefusalProbe = R"({"role":"assistant","content":"","refusal":"PROBED"})";
constexpr std::string_view kFunctionCallProbe =
    R"({"role":"assistant","content":"","function_call":{"name":"PROBED","arguments":"{}"}})";
constexpr std::string_view kFunctionRoleProbe = R"({"role":"function","name":"f","content":"PROBED"})";
constexpr std::string_view kLateSystemProbe = R"({"role":"system","content":"PROBED"})";
constexpr std::string_view kCallProbe =
    R"({"role":"assistant","content":"","tool_calls":[{"type":"function","function":{"name":"PROBED","arguments":"{}"}}]})";
constexpr std::string_view kNullContentCallProbe =
    R"({"role":"assistant","content":null,"tool_calls":[{"type":"function","function":{"name":"PROBED","arguments":"{}"}}]})";

constexpr std::string_view kOnlyText = "Moebius gives a model only text, and no images, audio, video or files";

// Ollama's field, and OpenAI's for an earlier spoken reply.
void refuse_media(const RequestFields& message) {
  for (const std::string_view name : {"images", "audio"}) {
    if (const Json* given = message.find(name); given != nullptr && text_of(*given) != "[]") {
      message.reject(name, "cannot be used: " + std::string(kOnlyText));
    }
  }
}

// All but the nulls, which templates take for given, and those that the caller writes itself.
void copy_members(JsonWriter& json, const RequestFields& object, std::initializer_list<std::string_view> except) {
  for (const auto& [name, value] : members_of(object.json())) {
    if (kind_of(*value) != JsonKind::kNull && std::ranges::find(except, name) == except.end()) {
      json.key(name).raw(text_of(*value));
    }
  }
}

// Empty unless it is a string: clients also have these fields in forms of their own, which go to the template as they
// are.
std::string_view text_in(const RequestFields& message, std::string_view name) {
  const Json* value = message.find(name);
  return value != nullptr && kind_of(*value) == JsonKind::kString ? string_of(*value) : std::string_view();
}

struct MessageContent {
  std::string text;
  std::string reasoning;
};

MessageContent read_parts(const RequestFields& message, const Json& parts) {
  if (size_of(parts) > kMaxMessages) {
    message.reject("content", "may have at most " + std::to_string(kMaxMessages) + " parts");
  }
  MessageContent content;
  int texts = 0;
  const auto add_text = [&](std::string_view text) { content.text.append(texts++ == 0 ? "" : "\n").append(text); };
  for (std::size_t i = 0; i < size_of(parts); ++i) {
    const Json& given = item_of(parts, i);
    if (kind_of(given) == JsonKind::kString) {
      add_text(string_of(given));
      continue;
    }
    const RequestFields part(given, message.path_of("content") + "[" + std::to_string(i) + "]");
    const std::string type = part.string("type").value_or("");
    if (type == "text" || type == "input_text" || type == "output_text") {
      add_text(part.required_string("text"));
    } else if (type == "refusal") {
      add_text(part.required_string("refusal"));
    } else if (type == "thinking") {
      content.reasoning.append(content.reasoning.empty() ? "" : "\n").append(part.required_string("thinking"));
    } else {
      part.reject("type", std::format(R"(is "{}" and must be "text": {})", excerpt(type), kOnlyText));
    }
  }
  return content;
}

MessageContent read_content(const RequestFields& message, std::string_view role) {
  if (message.find("content") == nullptr && (role == "assistant" || role == "tool" || role == "function")) {
    return {};
  }
  const Json& content = message.require("content");
  if (kind_of(content) == JsonKind::kString) {
    return {.text = std::string(string_of(content))};
  }
  if (kind_of(content) != JsonKind::kList) {
    message.reject("content", "must be a string or a list of text parts");
  }
  return read_parts(message, content);
}

std::optional<std::string> object_in(std::string_view text) {
  try {
    return text.empty() ? "{}" : text_of(*parse_object(text));
  } catch (const ApiError&) {
    return std::nullopt;
  }
}

}  // namespace

void MessageWriter::write(JsonWriter& json, std::span<const RequestFields> messages, std::string_view ending) {
  json.begin_array();
  for (const RequestFields& message : messages) {
    write_message(json, message, &message == &messages.back() ? ending : "");
  }
  json.end_array();
}

// As templates expect it: it has a role, and its content is one string.
void MessageWriter::write_message(JsonWriter& json, const RequestFields& message, std::string_view ending) {
  const std::string_view role = message.required_string("role");
  refuse_media(message);
  auto [text, reasoning] = read_content(message, role);
  if (const std::string_view refusal = text_in(message, "refusal"); !refusal.empty() && !shows(kRefusalProbe)) {
    text.append(text.empty() ? "" : "\n").append(refusal);
  }
  json.begin_object().key("role").string(role_for(role));
  // DeepSeek-V3's template shows calls only if their message has no content, so any text goes in a message before.
  if (ending.empty() && !message.objects("tool_calls", kMaxMessages).empty() && !shows(kCallProbe) &&
      shows(kNullContentCallProbe)) {
    if (!text.empty()) {
      json.key("content").string(text).end_object().begin_object().key("role").string(role);
    }
    json.key("content").null();
  } else {
    json.key("content").string(text + std::string(ending));
  }
  last_text_ = std::move(text);
  copy_members(json, message, {"role", "content", "reasoning_content", "tool_calls", "tool_call_id"});
  if (const auto id = renamed_.find(text_in(message, "tool_call_id")); id != renamed_.end()) {
    json.key("tool_call_id").string(id->second);
  } else if (const Json* given = message.find("tool_call_id")) {
    json.key("tool_call_id").raw(text_of(*given));
  }
  write_reasoning(json, message, reasoning);
  write_calls(json, message);
  json.end_object();
}

// "developer" is OpenAI's newer name for "system", and "function" its older one for "tool". Agents add instructions in
// mid-conversation. Those stay in their place even if the template has none for them, so the prefix cache still hits.
std::string_view MessageWriter::role_for(std::string_view given) {
  const bool is_late = past_instructions_;
  past_instructions_ = is_late || (given != "system" && given != "developer");
  if (given == "system" ||
      (given == "developer" && !template_.mentions("'developer'") && !template_.mentions("\"developer\""))) {
    return is_late && !shows(kLateSystemProbe) ? "user" : "system";
  }
  return given == "function" && !shows(kFunctionRoleProbe) ? "tool" : given;
}

void MessageWriter::write_reasoning(JsonWriter& json, const RequestFields& message, const std::string& in_parts) {
  const std::string_view thinking = text_in(message, "thinking");
  std::optional<std::string> reasoning =
      message.string(message.find("reasoning_content") ? "reasoning_content" : "reasoning");
  if (!reasoning && !in_parts.empty()) {
    reasoning = in_parts;
  } else if (!reasoning && !thinking.empty() && !shows(kThinkingProbe)) {
    reasoning = thinking;
  }
  if (!reasoning) {
    return;
  }
  json.key("reasoning_content").string(*reasoning);
  if (message.find("thinking") == nullptr && !shows(kReasoningProbe) && shows(kThinkingProbe)) {
    json.key("thinking").string(*reasoning);
  }
}

void MessageWriter::write_calls(JsonWriter& json, const RequestFields& message) {
  if (const auto calls = message.objects("tool_calls", kMaxMessages); !calls.empty()) {
    json.key("tool_calls").begin_array();
    for (const RequestFields& call : calls) {
      const RequestFields function(call.require("function"), call.path_of("function"));
      if (id_prefix_.empty()) {
        copy_members(json.begin_object(), call, {"function"});
      } else {
        copy_members(json.begin_object(), call, {"function", "id"});
        write_call_id(json, call, function);
      }
      write_function(json, function);
      json.end_object();
    }
    json.end_array();
  } else if (const RequestFields old = message.object("function_call");
             !text_in(old, "name").empty() && !shows(kFunctionCallProbe)) {
    json.key("tool_calls").begin_array().begin_object().key("type").string("function");
    write_function(json, old);
    json.end_object().end_array();
  }
}

// Such a model's ids have the function's name, and it imitates those that it is shown. A client may have its own.
void MessageWriter::write_call_id(JsonWriter& json, const RequestFields& call, const RequestFields& function) {
  const std::string_view given = text_in(call, "id");
  const std::string head = std::format("{}{}:", id_prefix_, function.required_string("name"));
  const std::string id = given.starts_with(head) ? std::string(given) : head + std::to_string(calls_);
  ++calls_;
  json.key("id").string(id);
  if (!given.empty()) {
    renamed_[given] = id;
  }
}

// Clients send arguments as a string of JSON, and most templates expect an object.
void MessageWriter::write_function(JsonWriter& json, const RequestFields& function) {
  json.key("function").begin_object().key("name").string(function.required_string("name")).key("arguments");
  const Json* arguments = function.find("arguments");
  const bool is_text = arguments != nullptr && kind_of(*arguments) == JsonKind::kString;
  met_calls_ = true;
  if (form_ == ArgumentsForm::kText) {
    json.string(is_text ? std::string(string_of(*arguments)) : text_of(function.object("arguments").json()));
  } else if (!is_text) {
    json.raw(text_of(function.object("arguments").json()));
  } else if (const std::optional<std::string> object = object_in(string_of(*arguments))) {
    json.raw(*object);
  } else {
    met_broken_arguments_ = true;
    if (form_ == ArgumentsForm::kObjectOrText) {
      json.string(string_of(*arguments));
    } else {
      json.begin_object().key("arguments").string(string_of(*arguments)).end_object();
    }
  }
  json.end_object();
}

bool MessageWriter::shows(std::string_view probe) {
  const auto [known, is_new] = shown_.try_emplace(probe, false);
  if (is_new) {
    std::string variables = R"({"add_generation_prompt":false,"messages":[{"role":"user","content":"q"},)";
    try {
      known->second = template_.render(variables.append(probe).append("]}")).find(kProbeWord) != std::string::npos;
    } catch (const Error&) {
      return false;  // it rejects the form
    }
  }
  return known->second;
}

}  // namespace moebius
