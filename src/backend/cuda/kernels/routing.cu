// A warp chooses for a token; a block counts its tokens' pairs by expert and appends them to the experts' lists; the
// last block to finish cuts the lists into tiles. The order within a list varies, and no result depends on it.
#include <algorithm>

#include "backend/cuda/kernels/reduce.cuh"
#include "backend/cuda/kernels/routing.h"

namespace moebius::cuda {
namespace {

constexpr int kMaxThreads = 1024;
static_assert(kMaxExperts <= kMaxThreads && kMaxExpertsPerToken <= 32);

// Lane i returns choice i, or -1.
template <int kPerLane>
__device__ int choose(const Choosing& choosing, int row, int count, bool padding) {
  const int lane = lane_index();
  std::uint32_t keys[kPerLane];  // 0 for an expert that is taken or absent
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = (i * 32) + lane;
    keys[i] = expert < choosing.experts
                  ? ordered_bits(tamed(row_of(choosing.logits, row, choosing.logit_stride)[expert]))
                  : 0;
  }
  int choice = -1;
  float logit = -INFINITY;
  for (int place = 0; place < count; ++place) {
    std::uint32_t best = 0;
    int best_expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > best) {
        best = keys[i];
        best_expert = (i * 32) + lane;
      }
    }
    const std::uint32_t top = __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, best == top ? best_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = (i * 32) + lane == winner ? 0 : keys[i];
    }
    if (lane == place) {
      choice = padding ? -1 : winner;
      logit = from_ordered_bits(top);
    }
  }
  const float highest = __shfl_sync(kAllLanes, logit, 0);
  const float weight = __expf(logit - highest);
  float sum = weight;
  if (!choosing.renormalize) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      sum += keys[i] == 0 ? 0.0F : __expf(from_ordered_bits(keys[i]) - highest);
    }
  }
  sum = reduce_lanes(sum, Sum{});
  if (lane < count) {
    choosing.choices[(row * count) + lane] = choice;
    choosing.weights[(row * count) + lane] = padding ? 0.0F : weight / sum;
  }
  return choice;
}

// Each thread brings one pair, or a negative expert. `counts` is zero, and thread e looks after expert e.
__device__ void group_pairs(const Grouping& grouping, int* counts, int expert, int pair) {
  __shared__ bool is_last;
  int place = expert >= 0 ? atomicAdd(&counts[expert], 1) : 0;
  __syncthreads();
  const bool has_expert = threadIdx.x < grouping.experts;
  int count = has_expert ? counts[threadIdx.x] : 0;

  if (gridDim.x > 1) {
    if (count > 0) {
      counts[threadIdx.x] = atomicAdd(&grouping.counters[threadIdx.x], count);
    }
    __threadfence();
    __syncthreads();
    place += expert >= 0 ? counts[expert] : 0;
    if (threadIdx.x == 0) {
      is_last = atomicInc(reinterpret_cast<unsigned*>(&grouping.counters[kMaxExperts]), gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    __syncthreads();
  }
  if (expert >= 0) {
    grouping.groups.pairs[(expert * grouping.rows) + place] = pair;
  }
  if (gridDim.x > 1) {
    if (!is_last) {
      return;
    }
    count = has_expert ? atomicExch(&grouping.counters[threadIdx.x], 0) : 0;
  }

  // Rounding sizes up never takes more tiles than the fewest.
  const int tiles = ceil_div(count, grouping.tile_tokens);
  const Scan scan = scan_block(tiles);
  for (int tile = 0, done = 0; tile < tiles; ++tile) {
    const int rest = count - done;
    const int size = min(min(round_up(ceil_div(rest, tiles - tile), grouping.granule), grouping.tile_tokens), rest);
    grouping.groups.tiles[scan.before + tile] = {static_cast<int>(threadIdx.x),
                                                 (static_cast<int>(threadIdx.x) * grouping.rows) + done, size};
    done += size;
  }
  const int experts = __syncthreads_count(count > 0);
  if (threadIdx.x == 0) {
    *grouping.groups.totals = {scan.total, experts};
  }
}

__device__ int* zeroed_counts() {
  __shared__ int counts[kMaxThreads];
  counts[threadIdx.x] = 0;
  __syncthreads();
  return counts;
}

template <int kPerLane>
__global__ __launch_bounds__(kMaxThreads) void choose_kernel(const Choosing choosing, const Grouping grouping) {
  release_next_kernel();
  int* counts = zeroed_counts();
  const int row = (blockIdx.x * (blockDim.x / 32)) + warp_index();
  const bool padding = row < grouping.rows && choosing.positions[row] == kPadding;
  await_inputs();
  const int expert = row < grouping.rows ? choose<kPerLane>(choosing, row, grouping.experts_per_token, padding) : -1;
  group_pairs(grouping, counts, expert, (row * grouping.experts_per_token) + lane_index());
}

__global__ __launch_bounds__(kMaxThreads) void group_kernel(const Grouping grouping) {
  release_next_kernel();
  int* counts = zeroed_counts();
  const int pair = (blockIdx.x * blockDim.x) + threadIdx.x;
  await_inputs();
  group_pairs(grouping, counts, pair < grouping.rows * grouping.experts_per_token ? grouping.choices[pair] : -1, pair);
}

// One block if that is enough for `wanted` threads, which saves the round trips between blocks. Otherwise small ones,
// but not so many that they queue for the counters.
Launch spread(int wanted, const Grouping& grouping) {
  const int share = wanted <= kMaxThreads ? wanted : std::max(wanted / 128, 256);
  const int threads = std::min(round_up(std::max(share, grouping.experts), 32), kMaxThreads);
  return {ceil_div(wanted, threads), threads};
}

}  // namespace

void choose_and_group(Queue& queue, const Choosing& choosing, const Grouping& grouping) {
  const Launch shape = spread(grouping.rows * 32, grouping);
  return choosing.experts <= 128 ? launch<choose_kernel<4>>(queue, shape, choosing, grouping)
                                 : launch<choose_kernel<kMaxExperts / 32>>(queue, shape, choosing, grouping);
}

void group(Queue& queue, const Grouping& grouping) {
  launch<group_kernel>(queue, spread(grouping.rows * grouping.experts_per_token, grouping), grouping);
}

}  // namespace moebius::cuda
