// A warp chooses for a token; a block counts its tokens' pairs by expert and appends them to the experts' lists; the
// last block to finish cuts the lists into tiles. The order within a list varies, and no result depends on it.
// Once a choice is made, an expert here means its slot.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/choosing.cuh"

namespace moebius::cuda {
namespace {

constexpr int kMaxThreads = 1024;
static_assert(kMaxExperts <= kMaxThreads && kMaxExpertsPerToken <= 32);

// Each thread brings one pair, or a negative expert. `counts` is zero, and thread e looks after expert e. Returns
// that expert's pairs in the block that finishes last, and 0 in the others.
__device__ int group_pairs(const Grouping& grouping, int* counts, int expert, int pair) {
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
      return 0;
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
  return count;
}

__device__ int* zeroed_counts() {
  __shared__ int counts[kMaxThreads];
  counts[threadIdx.x] = 0;
  __syncthreads();
  return counts;
}

template <typename Chooser>
__global__ __launch_bounds__(kMaxThreads) void choose_kernel(const Choosing choosing, const Grouping grouping) {
  __shared__ std::int16_t slots[kMaxExperts];
  __shared__ std::int16_t experts_in_slots[kMaxExperts];
  release_next_kernel();
  const int row = (blockIdx.x * (blockDim.x / 32)) + warp_index();
  const bool padding = row < grouping.rows && choosing.positions[row] == kPadding;
  if (const int expert = threadIdx.x; expert < grouping.experts) {  // fetched early, so that a choice need not wait
    const int slot = choosing.slots != nullptr ? choosing.slots[expert] : expert;
    slots[expert] = static_cast<std::int16_t>(slot);
    experts_in_slots[slot] = static_cast<std::int16_t>(expert);
  }
  int* counts = zeroed_counts();
  const int pair = (row * grouping.experts_per_token) + lane_index();
  Chooser::prefetch(choosing);
  await_inputs();
  int slot = -1;
  if (row < grouping.rows) {
    const Choice choice = padding ? Choice{} : Chooser::choose(choosing, row, grouping.experts_per_token);
    slot = choice.expert >= 0 ? slots[choice.expert] : -1;
    if (lane_index() < grouping.experts_per_token) {
      choosing.choices[pair] = slot;
      choosing.weights[pair] = choice.weight;
      if (choosing.record != nullptr) {
        choosing.record[pair] = choice.expert;
      }
    }
  }
  if (const int count = group_pairs(grouping, counts, slot, pair); count > 0 && choosing.tokens != nullptr) {
    atomicAdd(&choosing.tokens[experts_in_slots[threadIdx.x]],
              static_cast<unsigned>(count));  // which waits for no read
  }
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
  const Routing& routing = choosing.routing;
  const auto run = [&]<typename Chooser>(Chooser) { launch<choose_kernel<Chooser>>(queue, shape, choosing, grouping); };
  if (routing == Routing{.renormalize = routing.renormalize} && choosing.bias == nullptr &&
      choosing.choice_bias == nullptr) {
    if (choosing.experts <= 128) {
      return run(PlainChooser<4>());
    }
    return choosing.experts <= 256 ? run(PlainChooser<8>()) : run(PlainChooser<kMaxExperts / 32>());
  }
  // Groups whose number is no power of two leave up to half of the lanes idle.
  const int per_lane = ceil_div(choosing.experts / routing.groups, 32 / std::bit_ceil<unsigned>(routing.groups));
  if (per_lane <= 8) {
    return run(FullChooser<8>());
  }
  return per_lane <= 16 ? run(FullChooser<16>()) : run(FullChooser<kMaxExperts / 16>());
}

void group(Queue& queue, const Grouping& grouping) {
  launch<group_kernel>(queue, spread(grouping.rows * grouping.experts_per_token, grouping), grouping);
}

}  // namespace moebius::cuda
