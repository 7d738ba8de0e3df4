// Finds the tool calls in a reply. However the reply is cut into pieces, the results join to the same.
//
// A call is reported as soon as its name is known, and its arguments follow as they come: JSON unchecked, and tagged
// values as JSON. What begins like a call but never names a function is text after all, and so is whatever stands
// between a call's tags. Whitespace around calls is dropped.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/marker_scanner.h"
#include "text/parameter_value.h"
#include "text/tool_format.h"

namespace moebius {

struct ToolCallPart {
  int index = 0;
  std::string name;  // in a call's first part, and no other
  std::string arguments;
  std::string id;  // beside the name, if the model gave one
  bool operator==(const ToolCallPart&) const = default;
};

// Adds a part to the last of `parts` if it continues that call.
void append_part(std::vector<ToolCallPart>& parts, ToolCallPart part);

class ToolCallParser {
 public:
  // A tagged value that `types` does not describe may be of any type. If `types` is given, a call that leaves out
  // its opening marker must name one of its tools.
  ToolCallParser(const ToolFormat& format, bool only_one, std::shared_ptr<const ToolTypes> types = nullptr);

  // Both append to `text` and `calls`.
  void push(std::string_view piece, std::string& text, std::vector<ToolCallPart>& calls);
  void finish(std::string& text, std::vector<ToolCallPart>& calls);

  // Whether the only call that may be made is complete. Nothing is returned from then on.
  [[nodiscard]] bool done() const { return place_ == Place::kDone; }
  // Whether it is neither in a call nor between a marker and one.
  [[nodiscard]] bool in_text() const { return place_ == Place::kText; }
  // Whether a call has been reported whose end has not come.
  [[nodiscard]] bool in_call() const;

 private:
  enum class Place : std::uint8_t {
    kText,
    kBlock,  // after an opening marker, or a call
    kDone,
    kCall,  // that is one JSON object; the rest are the parts of a tagged call
    kName,
    kAfterName,
    kArguments,
    kBody,  // between tags
    kKey,
    kAfterKey,
    kValue,
  };

  // kBeyondCall is any tag that belongs after the call's end.
  enum class Tag : std::uint8_t { kCallOpen, kNameEnd, kKeyOpen, kKeyEnd, kJsonKeyEnd, kCallClose, kBeyondCall };
  using Expected = std::array<std::pair<Tag, std::string_view>, 5>;

  struct Call {
    int depth = 1;
    bool in_string = false;
    bool escaped = false;
    std::string key;  // of the member being read, with any quotes
    bool in_value = false;
    bool streaming = false;  // the member's value is the arguments' object
    std::string value;       // otherwise
    bool named = false;
    bool has_arguments = false;
    std::string early_arguments;  // that came before the name
    std::string name;             // as written between tags
    const ParameterTypes* types = nullptr;
    ParameterValue::Keys given;
    bool whole = false;  // it lacks only its closing tag

    void follow_json(char byte);
  };

  struct Results {
    std::string& text;
    std::vector<ToolCallPart>& calls;
  };

  void read(char byte, const Results& results);
  void read_text(char byte, std::string& text);
  void read_block(char byte, const Results& results);
  void read_call(char byte, const Results& results);
  void add_to_member(char byte, const Results& results);
  void add_arguments(std::string_view json, const Results& results);
  void end_member(const Results& results);
  void end_call(const Results& results);
  void end_block(std::string& text);
  [[nodiscard]] bool at_arguments() const;

  // In tool_call_tags.cpp.
  [[nodiscard]] Expected expected_tags() const;
  void read_tag(char byte, const Results& results);
  void take_tag(Tag tag, const Results& results);
  void refuse_tag(const Results& results);
  void leave_tags(std::string& text);
  void begin_name();
  void read_name(char byte, const Results& results);
  [[nodiscard]] std::string_view tagged_name() const;
  void report_name(const Results& results);
  void read_arguments(char byte, const Results& results);
  void read_key(char byte, const Results& results);
  void begin_value(Tag tag, const Results& results);
  void read_value(char byte, const Results& results);
  void take_value(std::string_view json, const std::optional<std::string>& rest, const Results& results);

  const ToolFormat* format_;
  bool only_one_;
  std::shared_ptr<const ToolTypes> types_;
  MarkerScanner markers_;
  Place place_ = Place::kText;
  Call call_;
  int calls_ = 0;
  std::string unproven_;       // the text that has not yet proved to be part of a call
  bool block_called_ = false;  // the last block made a call
  bool block_bare_ = false;    // it began without its opening marker
  bool skip_whitespace_ = false;
  std::size_t column_ = 0;     // the bytes of text since a line began or calls ended
  std::string tag_;            // what has been read of one, without whitespace
  std::size_t tag_start_ = 0;  // in `unproven_`
  std::optional<ParameterValue> value_;
};

}  // namespace moebius
