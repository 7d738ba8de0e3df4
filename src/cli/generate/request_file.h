// Reads a JSONL file of requests, a line at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "cli/generate/local_client.h"

namespace moebius {

// Windows' editors and shells put it before UTF-8.
inline constexpr std::string_view kUtf8Signature = "\xEF\xBB\xBF";

struct RequestLine {
  std::uint64_t number = 0;        // from 1, counting blank lines too
  std::string custom_id = "null";  // as JSON
  Endpoint endpoint = Endpoint::kCompletions;
  std::string body;
  std::optional<std::string> error;  // in OpenAI's form, if the line is no request
};

class RequestFile {
 public:
  // `defaults` is a JSON object of fields for the lines that lack them. Throws an Error if the file cannot be read, has
  // no lines, or is plainly not JSONL in UTF-8.
  RequestFile(std::filesystem::path path, std::string defaults);

  // Of the lines that are not blank. A pipe cannot be read twice, so it has none.
  [[nodiscard]] std::optional<std::uint64_t> count() const { return count_; }
  [[nodiscard]] bool has_more() const { return !text_.empty(); }
  RequestLine take();

 private:
  void read_ahead();

  std::filesystem::path path_;
  std::string defaults_;
  std::ifstream stream_;
  std::optional<std::uint64_t> count_;
  std::string text_;  // the next line
  std::uint64_t number_ = 0;
};

}  // namespace moebius
