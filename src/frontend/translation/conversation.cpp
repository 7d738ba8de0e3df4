#include "frontend/translation/conversation.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr std::string_view kWrapping = "moebius:";
constexpr auto kTextParts =
    std::to_array<std::string_view>({"text", "input_text", "output_text", "reasoning_text", "summary_text"});

bool gives_instructions(std::string_view role) { return role == "system" || role == "developer"; }

void join_text(std::string& text, std::string_view separator, std::string_view more) {
  text.append(text.empty() || more.empty() ? "" : separator).append(more);
}

}  // namespace

void Conversation::add_text(std::string_view role, std::string_view text, bool joins) {
  if (messages_.size() == 1 && gives_instructions(messages_.front().role) && gives_instructions(role)) {
    join_text(messages_.front().text, "\n\n", text);
  } else if (joins || role == "assistant") {
    join_text(last_or_new(role).text, "\n", text);
  } else {
    messages_.push_back({.role = std::string(role), .text = std::string(text)});
  }
}

void Conversation::add_reasoning(std::string_view text) { join_text(last_or_new("assistant").reasoning, "\n", text); }

void Conversation::add_call(std::string_view id, std::string_view name, std::string arguments) {
  last_or_new("assistant").calls.push_back({std::string(id), std::string(name), std::move(arguments)});
}

void Conversation::add_result(std::string_view call_id, std::string text) {
  messages_.push_back({.role = "tool", .text = std::move(text), .answered_call = std::string(call_id)});
}

bool Conversation::ends_with_answer() const {
  return !messages_.empty() && messages_.back().role == "assistant" && messages_.back().calls.empty() &&
         !messages_.back().text.empty();
}

bool Conversation::drop_oldest_turns() {
  const auto is_users = [](const Message& message) { return message.role == "user"; };
  std::size_t bytes = 0;
  for (const Message& message : messages_) {
    bytes += message.bytes();
  }
  const auto first = std::ranges::find_if(messages_, is_users);
  auto kept = first;
  std::size_t dropped_bytes = 0;
  for (auto message = first; message != messages_.end(); ++message) {
    if (is_users(*message)) {
      kept = message;
      if (dropped_bytes > bytes / 4) {
        break;
      }
    }
    dropped_bytes += message->bytes();
  }
  const bool drops = kept != first;
  messages_.erase(first, kept);
  return drops;
}

std::size_t Conversation::Message::bytes() const {
  std::size_t sum = role.size() + text.size() + reasoning.size();
  for (const Call& call : calls) {
    sum += call.name.size() + call.arguments.size();
  }
  return sum;
}

void Conversation::write(JsonWriter& json) const {
  json.begin_array();
  for (const Message* each : with_results_in_order()) {
    const Message& message = *each;
    json.begin_object().key("role").string(message.role).key("content").string(message.text);
    if (!message.reasoning.empty()) {
      json.key("reasoning_content").string(message.reasoning);
    }
    if (message.role == "tool") {
      json.key("tool_call_id").string(message.answered_call);
    }
    json.key("tool_calls").begin_array();
    for (const auto& [id, name, arguments] : message.calls) {
      json.begin_object().key("id").string(id).key("type").string("function").key("function").begin_object();
      json.key("name").string(name).key("arguments").string(arguments).end_object().end_object();
    }
    json.end_array().end_object();
  }
  json.end_array();
}

std::vector<const Conversation::Message*> Conversation::with_results_in_order() const {
  std::vector<const Message*> ordered;
  ordered.reserve(messages_.size());
  for (const Message& message : messages_) {
    ordered.push_back(&message);
  }
  const auto is_other = [](const Message* message) { return message->role != "tool"; };
  for (auto caller = ordered.begin(); caller != ordered.end();) {
    std::map<std::string_view, std::size_t> places;
    for (const Call& call : (*caller)->calls) {
      places.emplace(call.id, places.size());
    }
    const auto end = std::find_if(caller + 1, ordered.end(), is_other);
    std::ranges::stable_sort(caller + 1, end, {}, [&places](const Message* result) {
      const auto found = places.find(result->answered_call);
      return found == places.end() ? places.size() : found->second;
    });
    caller = end;
  }
  return ordered;
}

Conversation::Message& Conversation::last_or_new(std::string_view role) {
  if (messages_.empty() || messages_.back().role != role) {
    messages_.push_back({.role = std::string(role)});
  }
  return messages_.back();
}

std::string read_text_parts(const RequestFields& holder, std::string_view name) {
  const Json* given = holder.find(name);
  if (given != nullptr && kind_of(*given) == JsonKind::kString) {
    return std::string(string_of(*given));
  }
  if (given != nullptr && kind_of(*given) != JsonKind::kList) {
    holder.reject(name, "must be a string or a list of text parts");
  }
  std::string text;
  for (const RequestFields& part : holder.objects(name, kMaxMessages)) {
    join_text(text, "\n", read_text_part(part));
  }
  return text;
}

std::string_view read_text_part(const RequestFields& part) {
  const std::string_view type = part.required_string("type");
  if (type != "refusal" && std::ranges::find(kTextParts, type) == kTextParts.end()) {
    part.reject("type", "is `" + excerpt(type) + "`, and this model reads only text");
  }
  return part.required_string(type == "refusal" ? "refusal" : "text");
}

std::string wrap_reasoning(std::string_view reasoning) { return std::string(kWrapping).append(reasoning); }

std::string unwrap_reasoning(std::string_view wrapped) {
  return std::string(wrapped.starts_with(kWrapping) ? wrapped.substr(kWrapping.size()) : "");
}

}  // namespace moebius
