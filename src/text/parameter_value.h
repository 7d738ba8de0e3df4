// Turns a tagged argument's value into JSON as it arrives. Strings are bare there, so only the tool's schema tells the
// number 7 from the string "7". A value that is none of the types that it may be is a string.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "text/marker_scanner.h"
#include "text/tool_format.h"

namespace moebius {

// A set of JSON Schema's types.
using ValueTypes = std::uint8_t;
inline constexpr ValueTypes kStringType = 1;
inline constexpr ValueTypes kIntegerType = 2;
inline constexpr ValueTypes kFractionType = 4;
inline constexpr ValueTypes kNumberType = kIntegerType | kFractionType;
inline constexpr ValueTypes kBooleanType = 8;
inline constexpr ValueTypes kNullType = 16;
inline constexpr ValueTypes kArrayType = 32;
inline constexpr ValueTypes kObjectType = 64;
inline constexpr ValueTypes kAnyType = 127;

struct ParameterTypes {
  std::map<std::string, ValueTypes, std::less<>> named;
  ValueTypes others = kAnyType;
};

// By the tool's name.
using ToolTypes = std::map<std::string, ParameterTypes, std::less<>>;

// Appends `text` as the inside of a JSON string.
void append_in_json_string(std::string& json, std::string_view text);

// A string is passed on as it comes. What may be of another type is held until it is whole.
class ParameterValue {
 public:
  ParameterValue(const ToolFormat& format, ValueTypes types);

  // Appends to `json`. Returns whether `byte` completes the tag that closes the value.
  [[nodiscard]] bool push(char byte, std::string& json);
  // For a value that is cut short: gives up what is held, as a string that is left open.
  void finish(std::string& json);

 private:
  void add(std::string_view text, std::string& json);
  [[nodiscard]] bool proves_string(char byte);
  void begin_string(std::string& json);

  std::string_view padding_;
  ValueTypes types_;
  MarkerScanner closing_;
  bool begun_ = false;
  bool is_string_ = false;
  std::string held_;
  std::size_t first_ = std::string::npos;  // in `held_`, after any whitespace
};

}  // namespace moebius
