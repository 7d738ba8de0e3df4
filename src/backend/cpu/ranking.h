// Picks the likeliest few of many logits, for routing and sampling.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>

#include "base/sampling.h"

namespace moebius::cpu {

// A logit that is safe to order and to subtract: NaN counts as the least likely, and infinities become finite.
inline float comparable(float logit) {
  constexpr float kLimit = 1e30F;
  return logit > -kLimit ? std::min(logit, kLimit) : -kLimit;
}

// Fills `ids`, which is not empty, with the likeliest in order, ties to the lowest id.
inline void find_likeliest(std::span<const float> logits, std::span<std::int32_t> ids) {
  const auto likelier = [&](std::int32_t a, std::int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::make_heap(ids, likelier);
  for (auto id = static_cast<std::int32_t>(ids.size()); id < std::ssize(logits); ++id) {
    if (logits[id] > logits[ids.front()]) {
      std::ranges::pop_heap(ids, likelier);
      ids.back() = id;
      std::ranges::push_heap(ids, likelier);
    }
  }
  std::ranges::sort_heap(ids, likelier);
}

inline constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

// Top-k and min-p keep the logits above this. `candidates` has room for them all.
inline float floor_before_top_p(std::span<const float> logits, float largest, const Sampling& sampling,
                                std::int32_t* candidates) {
  float floor = kNoFloor;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    find_likeliest(logits, std::span(candidates, sampling.top_k));
    floor = std::nextafter(logits[candidates[sampling.top_k - 1]], kNoFloor);
  }
  if (sampling.min_p > 0.0F) {
    floor = std::max(floor, std::nextafter(largest + (sampling.temperature * std::log(sampling.min_p)), kNoFloor));
  }
  return floor;
}

}  // namespace moebius::cpu
