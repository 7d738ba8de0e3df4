// A warp's choice of one token's experts. Lane i gets choice i and its weight, and lanes past the last get -1.
#pragma once

#include "backend/cuda/kernels/reduce.cuh"
#include "backend/cuda/kernels/routing.h"

namespace moebius::cuda {

struct Choice {
  int expert = -1;
  float weight = 0.0F;
};

// Takes the `count` largest keys, and leaves 0 in their places, as for experts that are absent. A lane's key i is that
// of expert first + i * step. What comes in place of the weight is the key, as a number.
template <int kPerLane>
__device__ Choice take_best(std::uint32_t (&keys)[kPerLane], int first, int step, int count) {
  Choice choice{-1, -INFINITY};
  for (int place = 0; place < count; ++place) {
    std::uint32_t best = 0;
    int best_expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > best) {
        best = keys[i];
        best_expert = (i * step) + first;
      }
    }
    const std::uint32_t top = __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, best == top ? best_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = (i * step) + first == winner ? 0 : keys[i];
    }
    if (lane_index() == place) {
      choice = {winner, from_ordered_bits(top)};
    }
  }
  return choice;
}

// A softmax of the logits and nothing else.
template <int kPerLane>
struct PlainChooser {
  __device__ static void prefetch(const Choosing& /*choosing*/) {}

  __device__ static Choice choose(const Choosing& choosing, int row, int count) {
    std::uint32_t keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int expert = (i * 32) + lane_index();
      keys[i] = expert < choosing.experts
                    ? ordered_bits(tamed(row_of(choosing.logits, row, choosing.logit_stride)[expert]))
                    : 0;
    }
    const auto [expert, logit] = take_best(keys, lane_index(), 32, count);
    const float highest = __shfl_sync(kAllLanes, logit, 0);
    const float weight = __expf(logit - highest);
    float sum = weight;
    if (!choosing.routing.renormalize) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        sum += keys[i] == 0 ? 0.0F : __expf(from_ordered_bits(keys[i]) - highest);
      }
    }
    return {expert, weight / reduce_lanes(sum, Sum{})};
  }
};

// Any Routing, with both biases. Each group of experts has some neighbouring lanes to itself.
template <int kPerLane>
class FullChooser {
 public:
  __device__ static void prefetch(const Choosing& choosing) {
    const float* biases = lane_index() % 2 == 0 ? choosing.bias : choosing.choice_bias;
    if (const int expert = lane_index() / 2 * 32; biases != nullptr && expert < choosing.experts) {
      prefetch_line(biases + expert);
    }
  }

  __device__ static Choice choose(const Choosing& choosing, int row, int count) {
    const Routing& routing = choosing.routing;
    const int size = choosing.experts / routing.groups;
    const int lane_bits = __clz(routing.groups - 1) - 27;
    const int lanes = 1 << lane_bits;
    const int group = lane_index() >> lane_bits;
    const int most = (size + lanes - 1) >> lane_bits;
    const int first = (group * size) + ((lane_index() & (lanes - 1)) * most);
    const int own = min(most, min((group + 1) * size, choosing.experts) - first);
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        visit(i, first + i, i < own);
      }
    };
    const float* logits = row_of(choosing.logits, row, choosing.logit_stride);
    const bool biased = choosing.bias != nullptr;

    float ranks[kPerLane];
    for_each([&](int i, int expert, bool exists) { ranks[i] = exists ? logits[expert] : 0.0F; });
    if (biased) {
      for_each([&](int i, int expert, bool exists) { ranks[i] += exists ? choosing.bias[expert] : 0.0F; });
    }
    for_each([&](int i, int /*expert*/, bool exists) { ranks[i] = exists ? tamed(ranks[i]) : -INFINITY; });

    float highest = -INFINITY;
    float total = 0.0F;
    const auto softmax = [&](float logit) { return __fdividef(__expf(logit - highest), total); };
    if (routing.sigmoid) {
      for_each([&](int i, int /*expert*/, bool /*exists*/) { ranks[i] = fast_sigmoid(ranks[i]); });
    } else {
      for_each([&](int i, int /*expert*/, bool /*exists*/) { highest = fmaxf(highest, ranks[i]); });
      highest = reduce_lanes(highest, Max{});
      for_each([&](int i, int /*expert*/, bool /*exists*/) { total += __expf(ranks[i] - highest); });
      total = reduce_lanes(total, Sum{});
      // Without a bias the logits are in the right order, and still differ where their softmax underflows.
      if (choosing.choice_bias != nullptr) {
        for_each([&](int i, int /*expert*/, bool /*exists*/) { ranks[i] = softmax(ranks[i]); });
      }
    }
    if (choosing.choice_bias != nullptr) {
      for_each([&](int i, int expert, bool exists) { ranks[i] += exists ? choosing.choice_bias[expert] : 0.0F; });
    }
    std::uint32_t keys[kPerLane];
    for_each([&](int i, int /*expert*/, bool exists) { keys[i] = exists ? ordered_bits(tamed(ranks[i])) : 0; });
    if (routing.chosen_groups < routing.groups && !is_in_best_groups(routing, keys, group, lanes)) {
#pragma unroll
      for (std::uint32_t& key : keys) {
        key = 0;
      }
    }

    const int expert = take_best(keys, first, 1, count).expert;
    const float logit = expert >= 0 ? tamed(logits[expert] + (biased ? choosing.bias[expert] : 0.0F)) : -INFINITY;
    if (!routing.renormalize) {
      return {expert, (routing.sigmoid ? fast_sigmoid(logit) : softmax(logit)) * routing.scale};
    }
    const float weight = routing.sigmoid ? fast_sigmoid(logit) : __expf(logit - reduce_lanes(logit, Max{}));
    return {expert, weight / (reduce_lanes(weight, Sum{}) + 1e-20F) * routing.scale};
  }

 private:
  __device__ static bool is_in_best_groups(const Routing& routing, const std::uint32_t (&keys)[kPerLane], int own_group,
                                           int lanes) {
    std::uint32_t best = 0;
    std::uint32_t second = 0;
#pragma unroll
    for (const std::uint32_t key : keys) {
      second = max(second, min(best, key));
      best = max(best, key);
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      const std::uint32_t other = __shfl_xor_sync(kAllLanes, best, distance);
      second = max(max(second, __shfl_xor_sync(kAllLanes, second, distance)), min(best, other));
      best = max(best, other);
    }
    const float score = from_ordered_bits(best) + (routing.sigmoid && second != 0 ? from_ordered_bits(second) : 0.0F);
    int better = 0;
#pragma unroll 4
    for (int group = 0; group < routing.groups; ++group) {
      const float other = __shfl_sync(kAllLanes, score, group * lanes);
      better += other > score || (other == score && group < own_group) ? 1 : 0;
    }
    return better < routing.chosen_groups;
  }
};

}  // namespace moebius::cuda
