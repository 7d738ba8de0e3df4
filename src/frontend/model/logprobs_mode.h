// The distributions that a reply's logprobs can be of, and their names. The first and the last are vLLM's.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moebius {

enum class LogprobsMode : std::uint8_t {
  kRaw,        // the model's own
  kTempered,   // after logits processors and temperature
  kProcessed,  // after top-k, top-p and min-p too
};

inline constexpr auto kLogprobsModeNames =
    std::to_array<std::string_view>({"raw_logprobs", "tempered_logprobs", "processed_logprobs"});

constexpr std::string_view name(LogprobsMode mode) { return kLogprobsModeNames.at(static_cast<std::size_t>(mode)); }

}  // namespace moebius
