// Reads settings out of a config.json. Private to this folder, because the JSON library's header is heavy.
#pragma once

#include <algorithm>
#include <format>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "model/extras.h"

namespace moebius {

// Far beyond any real model, and small enough that no size computed from it overflows.
inline constexpr int kMaxPositions = 1 << 30;

// Each value is checked as it is read. Null counts as absent, but gets no default, as in transformers.
class Config {
 public:
  // In messages, `path` comes before each key.
  explicit Config(nlohmann::json values, std::string file = "config.json", std::string path = {})
      : values_(std::move(values)), file_(std::move(file)), path_(std::move(path)) {}

  [[nodiscard]] Config section(std::string_view key) const {
    expect(at(key).is_object(), key, "an object");
    return Config(at(key), file_, std::format("{}{}.", path_, printable(key)));
  }

  [[nodiscard]] std::vector<std::string> keys() const {
    std::vector<std::string> all;
    for (const auto& [key, value] : values_.items()) {
      all.push_back(key);
    }
    return all;
  }

  // How a message about it starts.
  [[nodiscard]] std::string name_of(std::string_view key) const {
    return std::format("{}: {}{}", file_, path_, printable(key));
  }

  void add_defaults(std::string_view text) {
    const nlohmann::json defaults = nlohmann::json::parse(text);
    for (const auto& [key, value] : defaults.items()) {
      values_.emplace(key, value);
    }
  }

  [[nodiscard]] bool has(std::string_view key) const {
    asked_.emplace(key);
    return values_.contains(key) && !values_[key].is_null();
  }

  [[nodiscard]] bool was_asked(const std::string& key) const { return asked_.contains(key); }

  [[nodiscard]] const nlohmann::json& at(std::string_view key) const {
    if (!has(key)) {
      refuse_null(key);
      throw Error(std::format("{} has no {}{}", file_, path_, printable(key)));
    }
    return values_[key];
  }

  [[nodiscard]] int size(std::string_view key, int most) const {
    const nlohmann::json& value = at(key);
    expect(value.is_number_unsigned() && value >= 1 && value <= most, key,
           std::format("a whole number from 1 to {}", most));
    return value.get<int>();
  }

  [[nodiscard]] double positive(std::string_view key) const {
    const nlohmann::json& value = at(key);
    expect(
        value.is_number() && value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max(),
        key, "a positive number");
    return value.get<double>();
  }

  [[nodiscard]] double positive_or(std::string_view key, double otherwise) const {
    return has(key) ? positive(key) : otherwise;
  }

  [[nodiscard]] float factor(std::string_view key) const { return static_cast<float>(positive(key)); }

  [[nodiscard]] bool flag(std::string_view key) const {
    expect(at(key).is_boolean(), key, "true or false");
    return at(key).get<bool>();
  }

  [[nodiscard]] std::string text(std::string_view key) const {
    expect(at(key).is_string(), key, "a string");
    return at(key).get<std::string>();
  }

  // An absent list is empty.
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const {
    if (!has(key)) {
      return {};
    }
    expect(at(key).is_array() && std::ranges::all_of(at(key), &nlohmann::json::is_string), key, "a list of strings");
    return at(key).get<std::vector<std::string>>();
  }

  void expect(bool holds, std::string_view key, std::string_view wanted) const {
    if (!holds) {
      throw Error(std::format("{} is {}, but must be {}", name_of(key), at(key).dump(), wanted));
    }
  }

  void refuse_null(std::string_view key) const {
    if (values_.contains(key) && values_[key].is_null()) {
      throw Error(std::format("{} is null; give it a value, or leave it out", name_of(key)));
    }
  }

  // Refuses a setting that changes the architecture, unless it is absent or has the value that changes nothing.
  void refuse_unless(std::string_view key, const nlohmann::json& neutral, std::string_view feature) const {
    if (has(key) && at(key) != neutral) {
      throw Error(std::format("{} is {}, and {} is not supported; use a checkpoint without it", name_of(key),
                              at(key).dump(), feature));
    }
  }

 private:
  nlohmann::json values_;
  std::string file_;
  std::string path_;
  mutable std::set<std::string> asked_;
};

}  // namespace moebius
