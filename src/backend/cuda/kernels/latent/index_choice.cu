// The indexer's choice: a block finds a row's best tokens exactly, and lists them in an order that only they decide.
//
// A token's key is its score and then its position, reversed, so that no two are equal and ties go to the earliest. The
// least key that is chosen is found a digit at a time, by counting. As soon as the tokens still in the running fit in
// shared memory, which is usually after one digit, they move there. So the scores are read twice.
#include "backend/cuda/kernels/latent/latent.h"
#include "backend/cuda/kernels/mma.cuh"
#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda::latent {
namespace {

using Key = std::uint64_t;

constexpr int kThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kSpareBits = 32 - kPositionBits;  // a key's lowest
constexpr int kMostCandidates = 8 * kThreads;
static_assert((64 - kSpareBits) % kDigitBits == 0 && kDigits == 2 * kThreads);

__device__ Key key_of(std::uint32_t score, std::uint32_t position) {
  return (Key{score} << 32U) | (~position << kSpareBits);
}
__device__ int position_of(Key key) { return ~static_cast<std::uint32_t>(key) >> kSpareBits; }

// Both sources of keys give each thread kOwn of every round's, as a function from their index to the key. Those past
// the end have a score of 0. Real scores are tamed, so that even their first digit is higher.
struct Scores {
  static constexpr int kOwn = 16;
  const std::uint32_t* scores;
  int count;

  __device__ auto load(int first) const {
    const auto position = [own = first + (static_cast<int>(threadIdx.x) * 4)](int i) {
      return own + (i / 4 * 4 * kThreads) + (i % 4);
    };
    uint4 vectors[kOwn / 4];
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      vectors[i / 4] = position(i) < count ? *reinterpret_cast<const uint4*>(scores + position(i)) : uint4{};
    }
    return [=](int i) {
      const uint4 vector = vectors[i / 4];
      const std::uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
      return key_of(words[i % 4], position(i));
    };
  }
};

struct Candidates {
  static constexpr int kOwn = 4;
  const Key* keys;
  int count;

  __device__ auto load(int first) const {
    return [*this, first](int i) {
      const int index = first + (i * kThreads) + threadIdx.x;
      return index < count ? keys[index] : 0;
    };
  }
};

// What is known of the least key that is chosen.
struct Bound {
  Key least;  // its digits so far, and then zeros
  int shift;  // the bits that are not known
  int above;  // keys with higher digits
  int level;  // keys with the same

  __device__ int reached() const { return above + level; }
};

// Of each two digits.
__device__ int2* digit_counts() {
  __shared__ int2 counts[kThreads];
  return counts;
}

template <bool kFirst = false, typename Source>
__device__ Bound add_digit(const Source& source, const Bound& known, int wanted) {
  __shared__ Bound found;
  int2* counts = digit_counts();
  const int shift = known.shift - kDigitBits;
  counts[threadIdx.x] = {0, 0};
  __syncthreads();
  for (int first = 0; first < source.count; first += Source::kOwn * kThreads) {
    const auto key_at = source.load(first);
#pragma unroll
    for (int i = 0; i < Source::kOwn; ++i) {
      const Key key = key_at(i);
      if (kFirst || (key ^ known.least) >> known.shift == 0) {
        atomicAdd(reinterpret_cast<int*>(counts) + ((key >> shift) % kDigits), 1);
      }
    }
  }
  __syncthreads();
  const int pair = kThreads - 1 - threadIdx.x;  // the highest digits come first
  const int2 own = counts[pair];
  const int above = known.above + scan_block(own.x + own.y).before;
  if (above < wanted && wanted <= above + own.x + own.y) {
    const bool is_odd = wanted <= above + own.y;
    found = {known.least + (static_cast<Key>((2 * pair) + (is_odd ? 1 : 0)) << shift), shift,
             is_odd ? above : above + own.y, is_odd ? own.y : own.x};
  }
  __syncthreads();
  return found;
}

// Calls keep(index, key) for the keys from `least` up.
template <typename Source, typename Keep>
__device__ void list_keys(const Source& source, Key least, Keep keep) {
  for (int first = 0, listed = 0; first < source.count; first += Source::kOwn * kThreads) {
    const auto key_at = source.load(first);
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < Source::kOwn; ++i) {
      kept |= (key_at(i) >= least ? 1U : 0U) << i;
    }
    const Scan scan = scan_block(__popc(kept));
    int index = listed + scan.before;
#pragma unroll
    for (int i = 0; i < Source::kOwn; ++i) {
      if ((kept >> i & 1U) != 0) {
        keep(index++, key_at(i));
      }
    }
    listed += scan.total;
  }
}

__global__ __launch_bounds__(kThreads) void choice_kernel(const std::uint32_t* all_scores, int stride,
                                                          const std::int32_t* positions, int wanted,
                                                          std::int32_t* all_chosen) {
  release_next_kernel();
  const Scores scores{row_of(all_scores, blockIdx.x, stride), positions[blockIdx.x] + 1};
  if (scores.count > wanted || blockIdx.x == 0) {
    await_inputs();
  }
  if (scores.count <= wanted) {
    return;
  }
  const auto choose = [chosen = row_of(all_chosen, blockIdx.x, wanted)](int index, Key key) {
    chosen[index] = position_of(key);
  };
  Bound bound = add_digit<true>(scores, {0, 64, 0, scores.count}, wanted);
  while (bound.reached() > max(wanted, kMostCandidates)) {
    bound = add_digit(scores, bound, wanted);
  }
  if (bound.reached() == wanted) {
    return list_keys(scores, bound.least, choose);
  }
  // From a shuffle, or the compiler works the address out again for every key.
  const SharedAddress keys = __shfl_sync(kAllLanes, shared_base(), 0);
  list_keys(scores, bound.least, [&](int index, Key key) { *shared_pointer<Key>(keys + (index * 8)) = key; });
  const Candidates candidates{shared_pointer<Key>(keys), bound.reached()};
  while (bound.reached() > wanted) {
    bound = add_digit(candidates, bound, wanted);
  }
  list_keys(candidates, bound.least, choose);
}

__global__ void select_kernel(const std::int32_t* from, const std::int32_t* rows, int width, std::int32_t* to) {
  release_next_kernel();
  const int row = rows[blockIdx.x];
  await_inputs();
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    row_of(to, blockIdx.x, width)[i] = row_of(from, row, width)[i];
  }
}

}  // namespace

void choose_tokens(Queue& queue, const Layer& layer, Range rows, const IndexBuffers& buffers, int stride) {
  const int wanted = layer.mixer.indexer.tokens;
  launch<choice_kernel>(queue, {rows.count, kThreads, (kMostCandidates * sizeof(Key)) + kSharedSlack}, buffers.scores,
                        stride, layer.batch.positions + rows.first, wanted,
                        layer.chosen_tokens + (std::int64_t{rows.first} * wanted));
}

void select_indices(Queue& queue, const std::int32_t* from, const std::int32_t* rows, int count, int width,
                    std::int32_t* to) {
  launch<select_kernel>(queue, {count, 256}, from, rows, width, to);
}

}  // namespace moebius::cuda::latent
