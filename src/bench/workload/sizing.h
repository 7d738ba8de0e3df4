// Shortens a rollout to what a machine can do in a given time.
#pragma once

#include <cstdint>
#include <span>

#include "bench/statistics.h"
#include "bench/workload/workload.h"

namespace moebius {

inline constexpr double kSmallestScale = 1.0 / 256;

// The largest scale of the replies, from kSmallestScale to 1, at which requests that all start together end within
// `seconds` and never hold more than `cache_tokens`. `step_seconds` gives a step's time by its requests.
double largest_scale(const Workload& rollout, std::span<const Point> step_seconds, double seconds,
                     std::int64_t cache_tokens);

}  // namespace moebius
