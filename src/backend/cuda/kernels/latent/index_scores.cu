// The indexer's scores. A warp keeps all heads of one row's query in registers and takes a page of keys at a time. In a
// chunk a block's warps have a row each and share the pages. For a row by itself they divide the pages.
#include "backend/cuda/kernels/latent/stretches.cuh"
#include "backend/cuda/kernels/latent/tokens.cuh"

namespace moebius::cuda::latent {
namespace {

constexpr int kWarps = 8;  // and pages in a step
constexpr int kStages = 3;
constexpr int kOverheadSteps = 1;
constexpr int kPageBytes = kPageTokens * kIndexSize * 2;
constexpr int kGroups = kIndexSize / 32;

struct Problem {
  Layer layer;
  Units units;
  IndexBuffers buffers;
  int stride;
  int weight_terms;
};

class IndexQuery {
  static constexpr int kOctets = kMaxIndexHeads / 8;
  static constexpr int kAtOnce = 4;  // octets of heads
  static_assert(kMaxIndexHeads == 2 * 32);

 public:
  // Heads past the last repeat it, with a weight of zero.
  __device__ IndexQuery(const Problem& problem, int index, const Turner& turner)
      : heads_(problem.layer.mixer.indexer.heads) {
    const int lane = lane_index();
    const Bf16* queries = row_of(problem.buffers.queries, index, heads_ * kIndexSize);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Bf16* query = queries + (min((octet * 8) + (lane / 4), heads_ - 1) * kIndexSize);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        queries_[octet][group] = load_vector(query, (group * 4) + (lane % 4));
      }
    }
    const int term_size = round_up(heads_, 8);
    const Bf16* terms = row_of(problem.buffers.weights, index * problem.weight_terms, term_size);
    std::uint32_t pairs[kMostWeightTerms];  // of heads 2 * lane and the next
#pragma unroll
    for (int i = 0; i < kMostWeightTerms; ++i) {
      const bool exists = i < problem.weight_terms && 2 * lane < heads_;
      pairs[i] = exists ? reinterpret_cast<const std::uint32_t*>(terms + (i * term_size))[lane] : 0;
    }
    float weights[2] = {};
#pragma unroll
    for (const std::uint32_t pair : pairs) {
      weights[0] += low_of(pair);
      weights[1] += (2 * lane) + 1 < heads_ ? high_of(pair) : 0.0F;
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      turner.turn(queries_[octet][0], queries_[octet][1]);
      weights_[octet][0] = __shfl_sync(kAllLanes, weights[0], (octet * 4) + (lane % 4));
      weights_[octet][1] = __shfl_sync(kAllLanes, weights[1], (octet * 4) + (lane % 4));
    }
  }

  // Every token's sum has the same order, so equal keys tie exactly. Slots past the `last` get 0, the least of all.
  __device__ void score(SharedAddress page, int last, std::uint32_t* scores) const {
    const int lane = lane_index();
    const SharedAddress own = page + tile_offset<kPageTokens>(lane % 16, lane / 16);
    uint4 keys[2 * kGroups];
#pragma unroll
    for (int k = 0; k < 2 * kGroups; ++k) {
      keys[k] = load_matrices(tile_step<kPageTokens>(own, 0, 2 * k));
    }
    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < kOctets; first += kAtOnce) {
      if (first == 0 || first * 8 < heads_) {
        float products[kAtOnce * 4];
        zero(products);
#pragma unroll
        for (int k = 0; k < 2 * kGroups; ++k) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            const uint4 query = queries_[first + i][k / 2];
            mma(products + (i * 4), keys[k], k % 2 == 0 ? query.x : query.z, k % 2 == 0 ? query.y : query.w);
          }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * 4; ++i) {
          sums[i / 2 % 2] = fmaf(fmaxf(products[i], 0.0F), weights_[first + (i / 4)][i % 2], sums[i / 2 % 2]);
        }
      }
    }
    // Even lanes finish the upper token, and odd ones the lower.
    const bool odd = lane % 2 == 1;
    float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, odd ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (const int token = (lane / 4) + (odd ? 8 : 0); lane % 4 < 2) {
      scores[token] = token <= last ? ordered_bits(tamed(sum)) : 0;
    }
  }

 private:
  int heads_;
  uint4 queries_[kOctets][kGroups];
  float weights_[kOctets][2];
};

__device__ void score_piece(const Problem& problem, int unit, Range steps) {
  const Layer& layer = problem.layer;
  const int lane = lane_index();
  const Range rows = problem.units.rows(layer.batch, unit);
  const int pages = min(ceil_div(context_of(layer.batch, rows), kPageTokens), steps.end() * kWarps);
  const std::int32_t* table = table_of(layer, rows.first);
  const auto stage_of = [&](int step) { return shared_base() + (step % kStages * kWarps * kPageBytes); };
  const auto look_up = [&](int step) { return table[min((step * kWarps) + warp_index(), pages - 1)]; };
  const auto fetch = [&](int step, int page) {
    if ((step * kWarps) + warp_index() < pages) {
      const Bf16* source = CachedToken(layer, page * kPageTokens).index_key() + (lane * 8);
      const SharedAddress target =
          stage_of(step) + (warp_index() * kPageBytes) + tile_offset<kPageTokens>(lane / 16, lane % 16);
#pragma unroll
      for (int token = 0; token < kPageTokens; token += 2) {
        copy_async(tile_step<kPageTokens>(target, token, 0), source + (token * kIndexSize));
      }
    }
    commit_copies();
  };
  int ahead[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    ahead[i] = look_up(steps.first + i);
  }
  const int row = rows.first + min(warp_index(), rows.count - 1);
  const int position = layer.batch.positions[row];
  const Turner turner(layer, position, layer.mixer.indexer.interleaved);
  __syncthreads();  // the last piece's pages have been read
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) {
    fetch(steps.first + i, ahead[i]);
  }
  await_inputs();

  const int index = row - problem.units.run.rows.first;
  const IndexQuery query(problem, index, turner);
  std::uint32_t* scores = row_of(problem.buffers.scores, index, problem.stride);
  const Range own = rows.count == 1 ? Range{warp_index(), 1} : Range{0, warp_index() < rows.count ? kWarps : 0};
  int next_page = ahead[kStages - 1];
  for (int step = steps.first; step < steps.end(); ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1, next_page);
    next_page = look_up(step + kStages);
#pragma unroll 1
    for (int i = own.first; i < min(own.end(), pages - (step * kWarps)); ++i) {
      const int token = ((step * kWarps) + i) * kPageTokens;
      query.score(stage_of(step) + (i * kPageBytes), position - token, scores + token);
    }
  }
}

// The GEMM before this has waited for the new tokens' keys, so the cache may be read at once.
__global__ __launch_bounds__(kWarps * 32) void score_kernel(const __grid_constant__ Problem problem) {
  release_next_kernel();
  const Layer& layer = problem.layer;
  const auto steps_of = [&](int unit) {
    const int context = context_of(layer.batch, problem.units.rows(layer.batch, unit));
    return context > layer.mixer.indexer.tokens ? ceil_div(context, kWarps * kPageTokens) : 0;
  };
  const Stretch<kOverheadSteps, decltype(steps_of)> stretch(problem.units.count(), steps_of);
  stretch.for_each([&](int unit, Range steps) { score_piece(problem, unit, steps); });
  if (blockIdx.y == 0) {
    await_inputs();
  }
}

}  // namespace

void score_tokens(Queue& queue, const Layer& layer, const Run& run, const IndexBuffers& buffers, int stride,
                  int weight_terms) {
  launch<score_kernel>(queue,
                       {dim3(1, queue.multiprocessors()), kWarps * 32, (kStages * kWarps * kPageBytes) + kSharedSlack},
                       Problem{layer, {run, run.chunks.count > 0 ? kWarps : 1}, buffers, stride, weight_terms});
}

}  // namespace moebius::cuda::latent
