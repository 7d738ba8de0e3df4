// Finds the flag that a word names, in all the spellings that the parsers of vLLM and SGLang allow.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "launch/foreign_table.h"

namespace moebius {

// Those of `serve`, by every name.
using OwnFlags = std::map<std::string, Arity, std::less<>>;

// --name.path=value, where the last two may be absent.
struct FlagWord {
  std::string name;  // with dashes for underscores
  std::string path;  // of a member within the flag's JSON, with its first dot
  std::optional<std::string> value;
};

struct KnownFlag {
  std::string name;
  Arity arity;
  bool negated = false;  // it was given as its opposite
};

// Unlike a negative number, or text with a space in it.
bool looks_like_flag(std::string_view word);
FlagWord split_flag(std::string_view word);
bool is_model_flag(std::string_view name);

// By its whole name, or with "no-" added or dropped if it takes no value, or by a beginning that no other flag has.
// Throws an Error that gives the nearest name.
KnownFlag find_flag(const std::string& name, const OwnFlags& own);

}  // namespace moebius
