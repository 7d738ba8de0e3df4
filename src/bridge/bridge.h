// What all of the Rust library's C interface uses; it is private to this layer. Handles other than a matcher's may be
// shared by threads. No callback may throw.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/numbers.h"

namespace moebius::bridge {

struct Bytes {
  const char* data;
  std::size_t size;
};

struct Tokens {
  const TokenId* data;
  std::size_t size;
};

// A function that takes one calls `write` once: with its answer if it returns true, else with the reason.
struct Reply {
  void* context;
  void (*write)(void* context, Bytes bytes);
};

inline Bytes bytes(std::string_view text) { return {text.data(), text.size()}; }

inline Reply reply_into(std::string& answer) {
  return {&answer,
          [](void* context, Bytes bytes) { static_cast<std::string*>(context)->assign(bytes.data, bytes.size); }};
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
