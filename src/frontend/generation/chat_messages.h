// Puts a chat's messages, in whichever form a client has them, into the form that the model's template reads.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"
#include "text/chat_template.h"

namespace moebius {

// What a template gets for a call's arguments. Broken ones are no JSON object, as when the reply was cut short.
enum class ArgumentsForm : std::uint8_t {
  kObjectOrText,  // broken ones as text, as transformers would pass them
  kObject,        // broken ones as {"arguments": text}
  kText,
};

// Its methods throw an ApiError that says what is wrong with a message.
class MessageWriter {
 public:
  // `id_prefix` is the ToolFormat's.
  MessageWriter(const ChatTemplate& chat_template, std::string_view id_prefix, ArgumentsForm form)
      : template_(chat_template), id_prefix_(id_prefix), form_(form) {}

  // Writes a list. `ending` is put after the last message's text.
  void write(JsonWriter& json, std::span<const RequestFields> messages, std::string_view ending);

  [[nodiscard]] bool met_calls() const { return met_calls_; }
  [[nodiscard]] bool met_broken_arguments() const { return met_broken_arguments_; }
  [[nodiscard]] const std::string& last_text() const { return last_text_; }

 private:
  void write_message(JsonWriter& json, const RequestFields& message, std::string_view ending);
  void write_reasoning(JsonWriter& json, const RequestFields& message, const std::string& in_parts);
  void write_calls(JsonWriter& json, const RequestFields& message);
  void write_call_id(JsonWriter& json, const RequestFields& call, const RequestFields& function);
  void write_function(JsonWriter& json, const RequestFields& function);
  [[nodiscard]] std::string_view role_for(std::string_view given);
  [[nodiscard]] bool shows(std::string_view probe);

  const ChatTemplate& template_;
  std::string_view id_prefix_;
  ArgumentsForm form_;
  bool past_instructions_ = false;
  bool met_calls_ = false;
  bool met_broken_arguments_ = false;
  std::string last_text_;
  int calls_ = 0;
  std::map<std::string_view, std::string> renamed_;  // the ids that the template gets, by the client's
  std::map<std::string_view, bool> shown_;           // by probe
};

}  // namespace moebius
