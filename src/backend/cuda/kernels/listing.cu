// One block lists a row. Sampling never needs the lowest logit that top-p keeps, so it is found here, a bit at a time:
// among each thread's few likeliest if they are enough, and otherwise in the whole row. Sums are in a fixed order, so
// the lists depend on the row alone.
#include "backend/cuda/kernels/listing.h"
#include "backend/cuda/kernels/logits_row.cuh"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 1024;

// Logits less the highest, over the temperature.
struct Scale {
  float highest;
  float coldness;

  __device__ float operator()(float logit) const { return (logit - highest) * coldness; }
  __device__ float weight(float logit) const { return fast_exp((*this)(logit)); }
};

template <typename Tokens, typename Measure>
__device__ float measure_from(const Tokens& tokens, float lowest, Measure measure) {
  float sum = 0.0F;
  tokens.for_each([&](float logit, TokenId) { sum += logit >= lowest ? measure(logit) : 0.0F; });
  return sum_of_block(sum);
}

// The highest logit from which the tokens measure at least `target`, or else `bound` if that is higher.
template <typename Tokens, typename Measure>
__device__ float highest_reaching(const Tokens& tokens, float target, float bound, float highest, Measure measure) {
  std::uint32_t bits = 0;
  for (std::uint32_t bit = 1U << 31U; bit != 0; bit >>= 1U) {
    const std::uint32_t trial = bits | bit;
    if (trial <= ordered_bits(bound) ||
        (trial <= ordered_bits(highest) && measure_from(tokens, from_ordered_bits(trial), measure) >= target)) {
      bits = trial;
    }
  }
  return from_ordered_bits(bits);
}

// Tokens that the shortlist lacks can only raise what it gives.
template <typename Measure>
__device__ float cut(const RowOfLogits& row, const Shortlist& shortlist, float target, float bound, float highest,
                     Measure measure) {
  bound = highest_reaching(shortlist, target, bound, highest, measure);
  return __syncthreads_or(shortlist.likeliest_left_out() > bound)
             ? highest_reaching(row, target, bound, highest, measure)
             : bound;
}

__device__ float lowest_kept(const RowOfLogits& row, const Sampling& sampling, Scale scale) {
  const Shortlist shortlist(row);
  float lowest = fmaxf(scale.highest + (sampling.temperature * logf(sampling.min_p)), kLeastPossibleLogit);
  if (sampling.top_k > 0 && sampling.top_k < row.end) {
    lowest = cut(row, shortlist, static_cast<float>(sampling.top_k), lowest, scale.highest, [](float) { return 1.0F; });
  }
  if (sampling.top_p < 1.0F) {
    const auto weight = [&](float logit) { return scale.weight(logit); };
    lowest = cut(row, shortlist, sampling.top_p * measure_from(row, lowest, weight), lowest, scale.highest, weight);
  }
  return lowest;
}

// The tokens from logit `lowest` up, and `also`.
struct Distribution {
  Scale scale;
  float lowest;
  TokenId also;
  float log_mass = 0.0F;

  __device__ bool has(float logit, TokenId token) const { return logit >= lowest || token == also; }
  __device__ TokenLogprob scored(float logit, TokenId token) const {
    return {token, has(logit, token) ? scale(logit) - log_mass : -INFINITY};
  }

  // Returns how many tokens it has.
  __device__ Scan normalise(const RowOfLogits& row) {
    int count = 0;
    float mass = 0.0F;
    row.for_each([&](float logit, TokenId token) {
      count += has(logit, token) ? 1 : 0;
      mass += has(logit, token) ? scale.weight(logit) : 0.0F;
    });
    log_mass = logf(sum_of_block(mass));
    return scan_block(count);
  }
};

__device__ void write_kept(const RowOfLogits& row, const Distribution& kept, Scan places, TokenLogprob* entries) {
  if (places.total <= kMaxScoredTokens) {
    row.for_each([&](float logit, TokenId token) {
      if (kept.has(logit, token)) {
        entries[places.before++] = kept.scored(logit, token);
      }
    });
    return;
  }
  // A warp makes 32 words before it writes them, since every write crosses to the host.
  const int words = mask_words_for(row.end);
  for (int first = warp_index() * 32; first < words; first += kThreads) {
    std::uint32_t own = 0;
    for (int lane = 0; lane < 32; ++lane) {
      const TokenId token = ((first + lane) * 32) + lane_index();
      const std::uint32_t word = __ballot_sync(kAllLanes, token < row.end && kept.has(row.at(token), token));
      own = lane == lane_index() ? word : own;
    }
    if (first + lane_index() < words) {
      reinterpret_cast<std::uint32_t*>(entries)[first + lane_index()] = own;
    }
  }
}

__global__ __launch_bounds__(kThreads) void list_kernel(const float* logits, int stride, int vocabulary,
                                                        const TokenLogprob* chosen, const ListedRow* rows,
                                                        TokenLogprob* entries) {
  const ListedRow listed = rows[blockIdx.x];
  const Sampling& sampling = listed.sampling;
  const RowOfLogits row{row_of(logits, listed.sample, stride), 0, vocabulary};
  const TokenId token = chosen[listed.sample].token;
  const bool is_greedy = sampling.temperature == 0.0F;
  const Scale tempered{score_of(best_of_block(row.own_best())),
                       is_greedy ? 1.0F : fminf(1.0F / sampling.temperature, 1e30F)};

  Distribution distribution{tempered, INFINITY, token};
  if (listed.filtered || listed.lists_kept) {
    if (!is_greedy) {
      distribution.lowest = fminf(lowest_kept(row, sampling, tempered), row.at(token));  // as the sample rounded it
    }
    const Scan places = distribution.normalise(row);
    if (threadIdx.x == 0) {
      entries[listed.summary()] = {places.total, distribution.scored(row.at(token), token).logprob};
    }
    if (listed.lists_kept) {
      write_kept(row, distribution, places, entries + listed.kept_tokens());
    }
  }
  if (!listed.filtered && sampling.top_logprobs + listed.named > 0) {
    distribution = {
        {tempered.highest, sampling.processed_logprob ? tempered.coldness : 1.0F}, kLeastPossibleLogit, token};
    distribution.normalise(row);
  }
  for_likeliest(row, sampling.top_logprobs, [&](int place, Candidate other) {
    entries[listed.likeliest() + place] = distribution.scored(score_of(other), token_of(other));
  });
  for (int i = threadIdx.x; i < listed.named; i += kThreads) {
    TokenLogprob& named = entries[listed.named_tokens() + i];
    const TokenId other = named.token;
    named = distribution.scored(row.at(other), other);
  }
}

}  // namespace

void list_tokens(Queue& queue, const float* logits, int stride, int vocabulary, const TokenLogprob* chosen,
                 std::span<const ListedRow> rows, TokenLogprob* entries) {
  launch<list_kernel>(queue, {.grid = static_cast<unsigned>(rows.size()), .threads = kThreads, .alone = true}, logits,
                      stride, vocabulary, chosen, rows.data(), entries);
}

}  // namespace moebius::cuda
