// The flags of vLLM and SGLang, and what each means here. docs/flags.md sums these tables up.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace moebius {

// How many values follow a flag. One with none has the value "true", or "false" if it is given with "no-" in front.
enum class Arity : std::uint8_t { kNone, kOne, kMany };

// In the tables, a string of names or values has a space between each and the next.
struct Synonym {
  std::string_view names;
  std::string_view ours;
};

enum class Verdict : std::uint8_t {
  kIgnored,  // with a warning: replies are drawn from the same distribution without it
  kRefused,
  kSizes,  // with the others of its kind, it says how many ranks there are
  kNodes,  // likewise, how the nodes meet
};

inline constexpr std::string_view kAnyValue = "*";

struct ForeignFlag {
  std::string_view names;
  Arity arity;
  std::string_view needless;  // the values that ask for what happens anyway, and pass in silence
  Verdict otherwise = Verdict::kIgnored;
  std::string_view reason;
};

std::span<const Synonym> synonyms();
std::span<const ForeignFlag> foreign_flags();

}  // namespace moebius
