// Appends strict JSON straight to a string. Every token of every stream passes through here, so it builds no tree.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <concepts>
#include <string>
#include <string_view>

namespace moebius {

// Places commas itself: json.begin_object().key("id").number(7).end_object().
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(&out) {}

  JsonWriter& begin_object() { return open('{'); }
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_array() { return open('['); }
  JsonWriter& end_array() { return close(']'); }

  // Keys and strings must be UTF-8.
  JsonWriter& key(std::string_view name);
  JsonWriter& string(std::string_view text);
  JsonWriter& boolean(bool value) { return raw(value ? "true" : "false"); }
  JsonWriter& null() { return raw("null"); }

  template <std::integral T>
  JsonWriter& number(T value) {
    return digits(value);
  }

  // JSON has no infinity or NaN: they become null.
  template <std::floating_point T>
  JsonWriter& number(T value) {
    return std::isfinite(value) ? digits(value) : null();
  }

  template <typename Range>
  JsonWriter& numbers(const Range& values) {
    begin_array();
    for (const auto value : values) {
      number(value);
    }
    return end_array();
  }

  // A value, or a run of an object's members, that is JSON already.
  JsonWriter& raw(std::string_view json);

 private:
  template <typename T>
  JsonWriter& digits(T value) {
    std::array<char, 32> buffer{};
    return raw({buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value).ptr});
  }

  JsonWriter& open(char bracket);
  JsonWriter& close(char bracket);

  std::string* out_;
  bool after_value_ = false;
};

}  // namespace moebius
