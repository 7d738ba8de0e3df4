// Finds the tool calls in a reply. However the reply is cut into pieces, the results join to the same.
//
// A call is reported as soon as its name is known, and its arguments follow as they come, unchecked.
// What begins like a call but never names a function is text after all. Whitespace around calls is dropped.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/marker_scanner.h"
#include "text/reply_syntax.h"

namespace moebius {

struct ToolCallPart {
  int index = 0;
  std::string name;  // in a call's first part, and no other
  std::string arguments;
  bool operator==(const ToolCallPart&) const = default;
};

// Adds a part to the last of `parts` if it continues that call.
void append_part(std::vector<ToolCallPart>& parts, ToolCallPart part);

class ToolCallParser {
 public:
  ToolCallParser(const ToolFormat& format, bool only_one);

  // Both append to `text` and `calls`.
  void push(std::string_view piece, std::string& text, std::vector<ToolCallPart>& calls);
  void finish(std::string& text);

  // Whether the only call that may be made is complete. Nothing is returned from then on.
  [[nodiscard]] bool done() const { return place_ == Place::kDone; }
  // Whether it is neither in a call nor between a marker and one.
  [[nodiscard]] bool in_text() const { return place_ == Place::kText; }
  // Whether a call has been reported whose end has not come.
  [[nodiscard]] bool in_call() const { return place_ == Place::kCall && call_.named; }

 private:
  enum class Place : std::uint8_t { kText, kBlock, kCall, kDone };  // a block is what follows an opening marker

  struct Call {
    int depth = 1;
    bool in_string = false;
    bool escaped = false;
    std::string key;  // of the member being read, with its quotes
    bool in_value = false;
    bool streaming = false;  // the member's value is the arguments' object
    std::string value;       // otherwise
    bool named = false;
    bool has_arguments = false;
    std::string early_arguments;  // that came before the name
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

  const ToolFormat* format_;
  bool only_one_;
  MarkerScanner markers_;
  Place place_ = Place::kText;
  Call call_;
  int calls_ = 0;
  std::string unproven_;       // the block's text since its last call, in case that no call comes of it
  bool block_called_ = false;  // the last block made a call
  bool skip_whitespace_ = false;
};

}  // namespace moebius
