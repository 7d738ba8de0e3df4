// What the options of vLLM and SGLang mean here: one of ours, or nothing, or an error that says why.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace moebius {

class UnsupportedFlag : public Error {
 public:
  using Error::Error;
};

// Our name for `flag`, which is `flag` itself unless it is another engine's for one of ours.
std::string_view own_flag_for(std::string_view flag);

// It takes no value, and asks for or allows what happens anyway.
bool is_needless(std::string_view flag);

// Whether `flag` sets something that is fixed here. If so, this throws an UnsupportedFlag unless its value is the fixed
// one. The error calls it `given_as`.
bool accept_if_fixed(std::string_view flag, std::string_view given_as, const std::function<std::string()>& take_value);

// SGLang's size for expert parallelism is needless if it is 1 or the number of ranks, and otherwise an UnsupportedFlag.
bool is_expert_size(std::string_view flag);
void check_expert_size(const std::string& size, const std::optional<std::string>& ranks);

// `list` has a space between each word and the next.
bool is_among(std::string_view word, std::string_view list);

}  // namespace moebius
