// Why not a library: a chat chunk took 0.23 us of CPU time here, 0.69 with Boost.JSON 1.91 in a stack arena (0.33 with
// the chunk's head spliced in by hand), and 2.8 with nlohmann 3.12. Boost wrote long lists of ids in 0.6 of our time,
// but it widens floats, so logprobs took 1.6 times as long and 1.5 times the bytes.
#include "frontend/json/json_writer.h"

namespace moebius {

JsonWriter& JsonWriter::key(std::string_view name) {
  string(name);
  *out_ += ':';
  after_value_ = false;
  return *this;
}

JsonWriter& JsonWriter::string(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  open('"');
  std::size_t plain_from = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte >= ' ' && byte != '"' && byte != '\\') {
      continue;
    }
    out_->append(text, plain_from, i - plain_from).push_back('\\');
    plain_from = i + 1;
    if (byte == '\n') {
      *out_ += 'n';
    } else if (byte >= ' ') {
      *out_ += text[i];
    } else {
      out_->append("u00").append({kHex[byte >> 4U], kHex[byte & 15U]});
    }
  }
  out_->append(text, plain_from);
  return close('"');
}

JsonWriter& JsonWriter::raw(std::string_view json) {
  if (after_value_) {
    *out_ += ',';
  }
  *out_ += json;
  after_value_ = true;
  return *this;
}

JsonWriter& JsonWriter::open(char bracket) {
  raw({&bracket, 1});
  after_value_ = false;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  *out_ += bracket;
  after_value_ = true;
  return *this;
}

}  // namespace moebius
