// Writes the grammar of arguments that are tagged one by one. A string is bare there, so it gets a rule of its own. Any
// other value is JSON, and is left to llguidance.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/grammar/grammar_cost.h"
#include "frontend/grammar/lark.h"
#include "frontend/grammar/parameter_schema.h"

namespace moebius {

// Its methods throw an ApiError if a schema cannot be enforced in the format.
class ParameterRules {
 public:
  // `cost` has each tool's schema once, and gets the copies that are made of its parts.
  ParameterRules(const ToolFormat& format, GrammarCost& cost) : format_(&format), cost_(&cost) {}

  // What matches the tool's arguments, given rules(). Notes in `types` how the parser is to read them.
  [[nodiscard]] std::string add(const Tool& tool, ParameterTypes& types);
  [[nodiscard]] const std::string& rules() const { return rules_; }

 private:
  struct Alternatives {
    std::vector<const Json*> strings;
    std::vector<std::string> others;  // their rules
  };

  // With no name, it may have any.
  [[nodiscard]] std::string parameter(std::optional<std::string_view> name, const Json& schema);
  void add_alternatives(const Json& schema, int depth, Alternatives& alternatives);
  // These rules have the tag that closes the string. The first is empty if the schema lists no strings, and the
  // second unless a strict tool's has nothing but a pattern for the whole string.
  [[nodiscard]] std::string listed_string(const Json& schema, ValueTypes types);
  [[nodiscard]] std::string matched_string(const Json& schema);
  [[nodiscard]] std::string free_string(std::size_t least, std::optional<std::size_t> most);
  [[nodiscard]] std::size_t length_before_close(std::size_t least) const;
  [[nodiscard]] std::string json_value(const Json& schema, ValueTypes types);
  void require_enforced(const Json& schema, std::span<const std::string_view> keywords) const;
  void refuse_if_strict(std::string_view keyword) const;
  std::string define(std::string_view kind, std::string_view attribute, std::string_view body);
  void spend(std::size_t bytes);

  const ToolFormat* format_;
  GrammarCost* cost_;
  const Tool* tool_ = nullptr;
  ParameterSchema* schema_ = nullptr;
  ParameterTypes* types_ = nullptr;
  std::string rules_;
  std::string any_string_;                    // its rule, once one is needed
  std::map<std::string, std::string> names_;  // by the rule's body, which many parameters share
  std::size_t spent_ = 0;
};

}  // namespace moebius
