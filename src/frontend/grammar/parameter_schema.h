// A tool's schema, taken apart by parameter, for the formats that tag each argument.
#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "frontend/json/request_body.h"
#include "text/parameter_value.h"

namespace moebius {

class ParameterSchema {
 public:
  // `json` is an object. What is malformed in it says nothing about types.
  explicit ParameterSchema(std::string_view json);

  [[nodiscard]] const Json& root() const { return *root_; }
  // What describes the arguments' object: the root, or what that refers to.
  [[nodiscard]] const Json& object() const { return *object_; }
  // Its own, and then those of the schemas that it combines. One that several of those declare may be anything.
  [[nodiscard]] std::vector<JsonMember> properties();
  // The schema of any other parameter.
  [[nodiscard]] const Json& others() const;

  // Null unless `schema` has a "$ref" that is a plain pointer into the root.
  [[nodiscard]] const Json* target_of(const Json& schema);
  // It may have too many, but never too few.
  [[nodiscard]] ValueTypes types_of(const Json& schema, int depth = 0);
  [[nodiscard]] ParameterTypes types();

 private:
  struct Declaration {
    JsonMember property;
    bool is_own;
    bool is_alternative;  // it is under an "anyOf" or a "oneOf"
  };

  [[nodiscard]] std::vector<Declaration> declarations();
  [[nodiscard]] const Json* step_into(const Json& parent, std::string_view step);

  std::shared_ptr<const Json> root_;
  const Json* object_;
  std::map<const Json*, ValueTypes> types_;
  std::map<const Json*, std::map<std::string_view, const Json*>> members_;  // an object's own search is linear
};

// Empty unless `schema` has a list by that name.
std::vector<const Json*> list_in(const Json& schema, std::string_view name);

}  // namespace moebius
