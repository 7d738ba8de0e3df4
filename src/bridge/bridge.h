// How C++ calls the Rust library, whose functions are in exports.h. Handles other than a matcher's may be shared by
// threads. No callback may throw.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/numbers.h"
#include "bridge/exports.h"

namespace moebius::bridge {

using Bytes = View<std::uint8_t>;

inline Bytes bytes(std::string_view text) { return {reinterpret_cast<const std::uint8_t*>(text.data()), text.size()}; }

inline std::string_view text(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data), bytes.size}; }

inline View<std::uint32_t> tokens(std::span<const TokenId> ids) {
  return {reinterpret_cast<const std::uint32_t*>(ids.data()), ids.size()};
}

inline Reply reply_into(std::string& answer) {
  return {&answer, [](void* context, Bytes bytes) { static_cast<std::string*>(context)->assign(text(bytes)); }};
}

// Returns a function's answer, or throws Error with its reason after `failure`.
template <typename Function, typename... Arguments>
std::string call(std::string_view failure, Function function, Arguments... arguments) {
  std::string answer;
  if (!function(arguments..., reply_into(answer))) {
    throw Error(std::string(failure) + ": " + answer);
  }
  return answer;
}

}  // namespace moebius::bridge
