// The tools of a request for a response. A model knows only functions with plain names, so a custom tool is a function
// of one string, and a namespace is the first part of its tools' names.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "frontend/json/request_fields.h"
#include "frontend/translation/translation.h"

namespace moebius {

// A tool as the client knows it.
struct ClientTool {
  std::string name;
  std::string space;  // empty if it is in no namespace
  bool is_custom = false;
};

// By the names that the model sees.
using ClientTools = std::map<std::string, ClientTool, std::less<>>;

// Gives the chat its `tools` and `tool_choice`. These two throw an ApiError that says what is wrong.
ClientTools read_response_tools(const RequestFields& fields, Translation& chat);
// Of a call, or of a reference to a tool.
std::string name_for_model(const RequestFields& named);

// Between a custom tool's input and its function's arguments. Arguments that were cut short give as much as they have,
// and those that hold no input are the input themselves.
std::string arguments_for_input(std::string_view input);
std::string input_in_arguments(std::string_view arguments);

}  // namespace moebius
