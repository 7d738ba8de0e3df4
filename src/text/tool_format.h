// How a model spells its tool calls. Each format is one row in tool_format.cpp, which the parser and the grammars read.
//
//   open lead CALL separator CALL ... tail close      all the calls, or one each if `between_blocks` is set
//   call.open NAME call.middle BODY call.close        a CALL
//   parameter.open KEY parameter.middle padding VALUE padding parameter.close      repeated, a BODY of kParameters
//
// The parts have the whitespace that the model's template gives them. A grammar demands it, and the parser ignores it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

enum class CallBody : std::uint8_t {
  kJsonCall,       // the whole call is the object {"name": ..., "arguments": {...}}, which the parser reads as JSON
  kJsonArguments,  // one JSON object
  kParameters,     // a tagged value for each argument, in which strings are bare
};

struct CallElement {
  std::string_view open;
  std::string_view middle;
  std::string_view close;

  // Whether `byte` ends the name or key that follows `open`.
  [[nodiscard]] bool ends_word(char byte) const;
};

struct ToolFormat {
  std::array<std::string_view, 4> names;  // vLLM's and SGLang's
  std::array<std::string_view, 2> signs;  // a chat template that has them all asks for this format

  std::string_view open;
  std::string_view other_open;  // what the model may write in its place; if it is `call.open`, it may leave `open` out
  std::string_view lead;
  std::string_view separator;
  std::string_view tail;
  std::string_view close;
  std::optional<std::string_view> between_blocks;

  CallBody body = CallBody::kParameters;
  CallElement call;
  std::string_view id_prefix;  // if set, NAME is written as the call's id: this, the name, a colon and a number

  CallElement parameter;
  std::string_view json_middle;  // if set, it marks a value that is JSON, and `parameter.middle` marks a string
  std::string_view padding;      // at most one byte
  std::string_view inner_token;  // a token of the model's own that is only a part of a tag

  // A call is a reply's last message, and its header has the name. Models order a header's parts in several ways, so
  // ReasoningParser respells it as `open` NAME `call.middle`.
  bool in_header = false;
  std::array<std::string_view, 2> end_tokens;  // that end a turn, whether or not the model's files say so

  // Whether `marker` begins a call with `open` left out. It does so only at the start of a line.
  [[nodiscard]] bool is_bare(std::string_view marker) const { return !marker.empty() && marker == call.open; }
  // The whitespace that `parameter.close` ends with: at most one byte.
  [[nodiscard]] std::string_view parameter_gap() const;
  // What a model that begins its calls with `marker` has left out or written, after where `open` belongs.
  [[nodiscard]] std::string implied_by(std::string_view marker) const;
  // Whatever may be a special token.
  [[nodiscard]] std::vector<std::string_view> markers() const;
};

// The first whose signs a template has is the model's.
std::span<const ToolFormat> tool_formats();

}  // namespace moebius
