// What llguidance's own limits miss. Its time and memory grow with the square of a regular expression's length and of
// a schema's properties, in steps that it neither meters nor can be stopped in. So those are measured beforehand.
#pragma once

#include <cstddef>
#include <string_view>

#include "frontend/json/request_body.h"

namespace moebius {

struct GrammarEstimate {
  std::size_t work_bytes = 0;  // the length of a plain grammar that takes as long to compile
  std::size_t held_bytes = 0;  // by each choice
  int subschemas = 0;
};

// Adds up over all of a request's schemas and grammars.
class GrammarCost {
 public:
  void add_regex(std::size_t bytes);
  // Each terminal counts as a regular expression, with the terminals that it names written out.
  void add_lark(std::string_view source, std::string_view field);
  void add_schema(const Json& schema);

  // Throws an ApiError that names `field` if they are too costly.
  void check(std::string_view field) const;
  // Of the grammar that they were made into, once they have passed the check.
  [[nodiscard]] GrammarEstimate estimate(std::size_t source_bytes) const;

 private:
  double squared_regex_bytes_ = 0.0;
  double squared_properties_ = 0.0;
  double subschemas_ = 0.0;
  bool measurable_ = true;
  bool too_deep_ = false;
};

}  // namespace moebius
