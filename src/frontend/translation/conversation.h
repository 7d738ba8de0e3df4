// Gathers the items or blocks of another API into a chat's messages.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"

namespace moebius {

// All that the assistant does in a row makes one message, as it was one reply. So do the instructions at the start,
// because many templates take only one.
class Conversation {
 public:
  // With `joins`, it continues the last message if that has the same role.
  void add_text(std::string_view role, std::string_view text, bool joins = false);
  void add_reasoning(std::string_view text);
  void add_call(std::string_view id, std::string_view name, std::string arguments);
  void add_result(std::string_view call_id, std::string text);

  // Whether the last message is the assistant's, and ends in text that a reply could continue.
  [[nodiscard]] bool ends_with_answer() const;
  // Drops the oldest turns that make a quarter of the text, but never the instructions or the user's last turn.
  // Returns whether it could drop any.
  bool drop_oldest_turns();

  // Writes a list. Results come in the order of their calls, because most templates show no ids.
  void write(JsonWriter& json) const;

 private:
  struct Call {
    std::string id;
    std::string name;
    std::string arguments;
  };

  struct Message {
    std::string role;
    std::string text;
    std::string reasoning;
    std::vector<Call> calls;
    std::string answered_call;

    [[nodiscard]] std::size_t bytes() const;
  };

  [[nodiscard]] std::vector<const Message*> with_results_in_order() const;
  Message& last_or_new(std::string_view role);

  std::vector<Message> messages_;
};

// A field that is a string, or a list of parts that hold text. Empty if it is absent.
std::string read_text_parts(const RequestFields& holder, std::string_view name);
std::string_view read_text_part(const RequestFields& part);

// Both APIs have a field that clients send back with reasoning and do not read. Where they might not send the reasoning
// itself, it goes there, so that the next prompt has it. It is not encrypted.
std::string wrap_reasoning(std::string_view reasoning);
// Empty for what another server wrapped.
std::string unwrap_reasoning(std::string_view wrapped);

}  // namespace moebius
