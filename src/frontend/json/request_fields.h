// Typed access to the fields of a request's JSON. A null counts as absent; a wrong type or range is a 400 that names
// the field.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "frontend/json/request_body.h"

namespace moebius {

class RequestFields {
 public:
  // `object` must outlive this. `path` is where it lies in the request, such as "messages[2]".
  explicit RequestFields(const Json& object, const std::string& path = {});

  [[nodiscard]] const Json* find(std::string_view name) const;
  [[nodiscard]] const Json& require(std::string_view name) const;
  [[noreturn]] void reject(std::string_view name, std::string_view complaint) const;
  [[nodiscard]] std::string path_of(std::string_view name) const { return prefix_ + std::string(name); }

  // An absent object or list reads as an empty one.
  [[nodiscard]] RequestFields object(std::string_view name) const;
  [[nodiscard]] std::vector<RequestFields> objects(std::string_view name, std::size_t most) const;
  [[nodiscard]] const Json& json() const { return *object_; }

  [[nodiscard]] bool flag(std::string_view name, bool otherwise = false) const;
  [[nodiscard]] std::optional<std::string> string(std::string_view name) const;
  [[nodiscard]] std::string_view required_string(std::string_view name) const;
  [[nodiscard]] std::optional<double> number(std::string_view name, double lowest, double highest) const;
  [[nodiscard]] std::optional<int> integer(std::string_view name, int lowest,
                                           int highest = std::numeric_limits<int>::max()) const;
  // Any integer of 64 bits, signed or not.
  [[nodiscard]] std::optional<std::uint64_t> bits(std::string_view name) const;
  // One string or a list of them.
  [[nodiscard]] std::vector<std::string> strings(std::string_view name, std::size_t most) const;

 private:
  // Null if it is absent.
  [[nodiscard]] const Json* find_kind(std::string_view name, JsonKind kind, std::string_view expected) const;
  void require_at_most(std::string_view name, const Json& list, std::size_t most) const;

  const Json* object_;
  std::string prefix_;
};

// A string that replies and logs repeat, and so a short one.
std::optional<std::string> read_name(const RequestFields& fields, std::string_view name);

// Enough of a client's text to recognise it by in an error.
std::string excerpt(std::string_view text);

}  // namespace moebius
