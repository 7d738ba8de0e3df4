// Rewrites a request of another API as one of OpenAI's chats, so that a single reader gives both their meaning, their
// defaults and their limits. Errors name the fields that the client wrote.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/json/api_error.h"
#include "frontend/openai/request.h"
#include "frontend/translation/conversation.h"

namespace moebius {

// Its methods throw an Error that says what is wrong with the request.
class Translation {
 public:
  // The chat begins with all the request's fields but `own`, so vLLM's extra ones work in every API.
  Translation(const RequestFields& request, std::initializer_list<std::string_view> own, std::string messages_field);
  Translation(const Translation&) = delete;
  Translation& operator=(const Translation&) = delete;

  [[nodiscard]] Conversation& conversation() { return conversation_; }

  // Begins the chat's field `name`, whose value the caller then writes. Errors call it `source`.
  JsonWriter& set(std::string_view name, std::string source);
  // Sets it to the value of `from`'s field `source`, if there is one.
  void copy(std::string_view name, const RequestFields& from, std::string_view source);
  // For a path within a field that has been set.
  void rename(std::string_view path, std::string source);

  [[nodiscard]] ParsedChat read(const ServedModel& model, int max_model_len) const;
  [[nodiscard]] std::size_t count_tokens(const ServedModel& model) const;

 private:
  struct Name {
    std::string_view in_chat;
    std::string source;
  };

  [[nodiscard]] std::shared_ptr<const Json> parse() const;
  [[nodiscard]] std::string source_of(std::string_view path) const;
  [[nodiscard]] ApiError renamed(const ApiError& error) const;

  std::string members_;
  JsonWriter json_{members_};
  std::vector<Name> names_;
  Conversation conversation_;
};

// Writes a chat's tool from one that has `description`, `strict` and its schema side by side.
void write_function_tool(JsonWriter& json, std::string_view name, const RequestFields& tool,
                         std::string_view schema_field);
// Writes what names a tool in a chat's `tool_choice`.
void write_tool_reference(JsonWriter& json, std::string_view name);
std::string read_tool_name(const RequestFields& tool);

}  // namespace moebius
