#include "frontend/responses/input.h"

#include <format>
#include <memory>
#include <string>
#include <utility>

#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"
#include "frontend/responses/ids.h"
#include "frontend/responses/tools.h"

namespace moebius {
namespace {

// A message need not say that it is one, and nor need a reference.
std::string type_of_item(const RequestFields& item) {
  const bool is_reference = item.find("id") != nullptr && item.find("role") == nullptr;
  return item.string("type").value_or(is_reference ? "item_reference" : "message");
}

std::string read_reasoning_item(const RequestFields& item) {
  std::string text = read_text_parts(item, "content");
  text = text.empty() ? unwrap_reasoning(item.string("encrypted_content").value_or("")) : text;
  return text.empty() ? read_text_parts(item, "summary") : text;
}

std::string read_required_text(const RequestFields& item, std::string_view name) {
  if (item.find(name) == nullptr) {
    item.reject(name, "is required");
  }
  return read_text_parts(item, name);
}

void read_item(const RequestFields& item, Conversation& conversation) {
  const std::string type = type_of_item(item);
  if (type == "message") {
    const std::string_view role = item.required_string("role");
    if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
      item.reject("role", R"(must be "user", "assistant", "system" or "developer")");
    }
    conversation.add_text(role, read_required_text(item, "content"));
  } else if (type == "reasoning") {
    conversation.add_reasoning(read_reasoning_item(item));
  } else if (type == "function_call" || type == "custom_tool_call") {
    const std::string_view id = item.required_string("call_id");
    const std::string name = name_for_model(item);
    conversation.add_call(id, name,
                          type == "function_call" ? std::string(item.required_string("arguments"))
                                                  : arguments_for_input(item.required_string("input")));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    const std::string_view id = item.required_string("call_id");
    conversation.add_result(id, read_required_text(item, "output"));
  } else {
    item.reject("type", "is `" + excerpt(type) +
                            "`, and only messages, reasoning, and calls of function and custom tools can be read");
  }
}

std::shared_ptr<const ConversationItem> referred_to(const RequestFields& reference, ResponseStore& store,
                                                    std::string_view key) {
  const std::string_view id = reference.required_string("id");
  const std::optional<ItemPlace> place = place_of_item(id);
  const auto response = place ? store.find(place->response_id, key) : nullptr;
  if (!response || place->index >= response->items.size()) {
    throw ApiError(HttpStatus::kBadRequest, "the item " + store.explain_absence(id), reference.path_of("id"));
  }
  return response->items[place->index];
}

// An item as it is listed: with our id, which is unique, and with what a request may leave out.
std::string listed_item(const RequestFields& item, std::string_view id) {
  const std::string type = type_of_item(item);
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("id").string(id).key("type").string(type);
  if (item.find("status") == nullptr) {
    json.key("status").string("completed");
  }
  for (const auto& [name, value] : members_of(item.json())) {
    if (type == "message" && name == "content" && kind_of(*value) == JsonKind::kString) {
      json.key(name).begin_array().begin_object().key("text").string(string_of(*value));
      json.raw(item.required_string("role") == "assistant" ? R"("type":"output_text","annotations":[])"
                                                           : R"("type":"input_text")");
      json.end_object().end_array();
    } else if (name != "id" && name != "type" && kind_of(*value) != JsonKind::kNull) {
      json.key(name).raw(text_of(*value));
    }
  }
  json.end_object();
  return out;
}

class InputReader {
 public:
  InputReader(ResponseStore& store, std::string_view key, std::string_view response_id, Conversation& conversation)
      : store_(store), key_(key), response_id_(response_id), conversation_(conversation) {}

  void continue_from(const std::string& id) {
    const auto previous = store_.find(id, key_);
    if (!previous) {
      throw ApiError(HttpStatus::kBadRequest, "the previous response " + store_.explain_absence(id),
                     "previous_response_id", "previous_response_not_found");
    }
    for (const auto& item : previous->items) {
      add_stored(item);
    }
  }

  void add_given(const RequestFields& item) {
    if (type_of_item(item) == "item_reference") {
      add_stored(referred_to(item, store_, key_));
      return;
    }
    read_item(item, conversation_);
    const std::string id = item_id(type_of_item(item) == "message" ? "msg_" : "item_", response_id_, items_.size());
    keep(std::make_shared<const ConversationItem>(id, listed_item(item, id)));
  }

  [[nodiscard]] ConversationItems items() && { return std::move(items_); }

 private:
  void add_stored(const std::shared_ptr<const ConversationItem>& item) {
    keep(item);
    read_item(RequestFields(*parse_object(item->json())), conversation_);
  }

  // A short request can name a great deal that is stored.
  void keep(std::shared_ptr<const ConversationItem> item) {
    bytes_ += item->json().size();
    items_.push_back(std::move(item));
    if (items_.size() > kMaxMessages || bytes_ > kMaxConversationBytes) {
      throw ApiError::in_field("input", std::format("may have, with all that it continues, {} items and {} bytes",
                                                    kMaxMessages, kMaxConversationBytes));
    }
  }

  ResponseStore& store_;
  std::string_view key_;
  std::string_view response_id_;
  Conversation& conversation_;
  ConversationItems items_;
  std::size_t bytes_ = 0;
};

}  // namespace

ConversationItems read_response_input(const RequestFields& fields, ResponseStore& store, std::string_view key,
                                      std::string_view response_id, Conversation& conversation) {
  InputReader reader(store, key, response_id, conversation);
  const std::optional<std::string> previous = fields.string("previous_response_id");
  if (previous) {
    reader.continue_from(*previous);
  }
  const Json* input = previous ? fields.find("input") : &fields.require("input");
  if (input != nullptr && kind_of(*input) == JsonKind::kString) {
    std::string message;
    JsonWriter(message).begin_object().key("role").string("user").key("content").string(string_of(*input)).end_object();
    reader.add_given(RequestFields(*parse_object(message)));
  } else if (input != nullptr && kind_of(*input) != JsonKind::kList) {
    fields.reject("input", "must be a string or a list of items");
  } else {
    for (const RequestFields& item : fields.objects("input", kMaxMessages)) {
      reader.add_given(item);
    }
  }
  return std::move(reader).items();
}

std::size_t stored_input_bytes(const RequestFields& fields, ResponseStore& store, std::string_view key) {
  const auto previous = store.find(fields.string("previous_response_id").value_or(""), key);
  std::size_t bytes = previous ? bytes_of_items(previous->items) : 0;
  if (const Json* input = fields.find("input"); input != nullptr && kind_of(*input) == JsonKind::kList) {
    for (const RequestFields& item : fields.objects("input", kMaxMessages)) {
      bytes += type_of_item(item) == "item_reference" ? referred_to(item, store, key)->json().size() : 0;
    }
  }
  return bytes;
}

}  // namespace moebius
