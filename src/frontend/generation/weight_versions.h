// Which version of the weights made which of a reply's tokens.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/json/json_writer.h"
#include "schedule/request.h"

namespace moebius {

class WeightVersions {
 public:
  // Takes a reply's outputs in order, and returns whether this one begins a span.
  bool add(const Output& output);

  // The last token's. A reply with no token has the version that the engine had when it ended.
  [[nodiscard]] std::string_view last() const;
  [[nodiscard]] bool several() const { return spans_.size() > 1; }
  // A list of {version, start, end}, as SGLang has it. They count the reply's tokens, and `end` is exclusive.
  void write_spans(JsonWriter& json) const;

 private:
  struct Span {
    std::shared_ptr<const std::string> version;
    std::size_t start = 0;
    std::size_t end = 0;
  };

  std::vector<Span> spans_;
};

}  // namespace moebius
