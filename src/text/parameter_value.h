// Turns a tagged argument's value into JSON as it arrives. Strings are bare there, so only the tool's schema tells the
// number 7 from the string "7". A value that is none of the types that it may be is a string.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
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
  bool enforced = false;  // a grammar spells the tags, so there are no slips to forgive
  // How many characters that grammar takes as a string's own before it looks for the closing tag.
  std::map<std::string, std::size_t, std::less<>> least_lengths;
};

// By the tool's name.
using ToolTypes = std::map<std::string, ParameterTypes, std::less<>>;

// Appends `text` as the inside of a JSON string.
void append_in_json_string(std::string& json, std::string_view text);

// Whether a value that is written as `text` comes out as a string.
bool reads_as_string(std::string_view text, ValueTypes types);

// A string is passed on as it comes. What may be of another type is held until it is whole.
//
// The closing tag ends the value only before another parameter, the call's end or the reply's. Without that tag, a line
// that opens a parameter which the call still lacks ends it, and so do the call's closing tags at the reply's end.
class ParameterValue {
 public:
  using Keys = std::set<std::string, std::less<>>;

  // `tool` may be null, and must outlive the value.
  ParameterValue(const ToolFormat& format, const ParameterTypes* tool, ValueTypes types, std::size_t least_length);

  // Both append to `json`. If the value has ended, they return what has been read beyond it and its closing tag.
  [[nodiscard]] std::optional<std::string> push(char byte, const Keys& given, std::string& json);
  // A value that is cut short gives up what is held, as a string that is left open.
  [[nodiscard]] std::optional<std::string> finish(std::string& json);

  // Whether the call would be whole if the reply ended here.
  [[nodiscard]] bool ends_call() const;

 private:
  enum class Markup : std::uint8_t { kText, kUndecided, kEnd };

  [[nodiscard]] Markup read_markup(char byte, const Keys& given);
  [[nodiscard]] Markup read_opening(char byte, const Keys& given) const;
  [[nodiscard]] bool may_close() const;
  void read_plain(char byte, std::string& json);
  [[nodiscard]] std::string end(std::string& json);
  void add(std::string_view text, std::string& json);
  [[nodiscard]] bool proves_string(char byte);
  void begin_string(std::string& json);

  const ToolFormat* format_;
  const ParameterTypes* tool_;
  ValueTypes types_;
  std::size_t least_length_;
  bool enforced_;
  std::string_view close_;
  std::string_view line_break_;
  std::array<std::string, 3> endings_;       // the closing tag with each tag that may follow it, spelled as `tags_` is
  std::array<std::string, 3> call_endings_;  // likewise

  std::string markup_;       // from a "<" that may end the value
  std::string tags_;         // the same, without whitespace unless that is enforced
  bool break_held_ = false;  // before `markup_`
  std::size_t length_ = 0;   // in characters, before `markup_`
  bool quoted_ = false;      // within a string of a value that is JSON
  bool escaped_ = false;
  bool begun_ = false;
  bool is_string_ = false;
  std::string held_;
  std::size_t first_ = std::string::npos;  // in `held_`, after any whitespace
};

}  // namespace moebius
