// How a model marks its reasoning. Each format is one row in reasoning_format.cpp, which the parser and the guides
// read.
//
//   open REASONING close ANSWER                       with no `header`
//   HEADER TEXT close header.start HEADER TEXT ...    with one: a reply is messages, and each header says what follows
//   open CHANNEL recipient NAME type TYPE header.end  a HEADER; the recipient and the type may be absent or come first
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace moebius {

// Text that runs on for longer is no header.
inline constexpr std::size_t kMaxHeaderBytes = 512;

struct MessageHeader {
  std::string_view start;  // the prompt ends with the first
  std::string_view recipient;
  std::string_view functions;  // what a recipient begins with if it is one of the request's tools
  std::string_view type;
  std::string_view end;

  std::string_view reasoning_channel;
  std::string_view calls_channel;  // with no recipient, it has words for the user
  std::string_view answer_channel;
};

struct ReasoningFormat {
  std::array<std::string_view, 13> names;  // vLLM's and SGLang's
  std::array<std::string_view, 2> signs;   // a chat template that has them all asks for this format

  std::string_view open;
  std::string_view close;
  std::optional<MessageHeader> header;

  // Whatever may be a special token.
  [[nodiscard]] std::vector<std::string_view> markers() const;
};

// The first whose signs a template has is the model's.
std::span<const ReasoningFormat> reasoning_formats();

}  // namespace moebius
