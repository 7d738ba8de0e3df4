// Many blocks survey a row, which settles a greedy or plain sample. For the rest, one block a row makes a few more
// passes, with no sort. Top-k finds its threshold by radix selection, among each thread's few likeliest. Top-p takes
// the plain sample, and samples again from only the likelier tokens if that lies outside the nucleus; each token's
// noise stays the same, so the result is exactly the nucleus's own winner. A row with logits processors is surveyed as
// the model gave it, for its logprobs, and then edited in place.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/logits_row.cuh"
#include "backend/cuda/kernels/sampling.h"
#include "base/random.h"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kLeastSurveyThreads = 128;

__device__ bool has_top_k(const SampleRow& sample_row, int vocabulary) {
  return sample_row.sampling.top_k > 0 && sample_row.sampling.top_k < vocabulary;
}
// Whether it is a random sample from the whole row as the model gave it, top-p aside.
__device__ bool is_plain(const SampleRow& sample_row, int vocabulary) {
  return sample_row.given == kSample && sample_row.sampling.temperature != 0.0F && !has_top_k(sample_row, vocabulary) &&
         sample_row.sampling.min_p == 0.0F && !sample_row.processors.any();
}
__device__ float coldness_of(const SampleRow& sample_row) {
  return fminf(1.0F / sample_row.sampling.temperature, 1e30F);
}

struct Outcome {
  Candidate winner = 0;
  float mass = 0.0F;
};

// A sample among the tokens from logit `lowest` up to `best`.
template <typename Tokens>
__device__ Outcome race(const Tokens& tokens, const SampleRow& sample_row, Candidate best, float lowest) {
  const float highest = score_of(best);
  const float coldness = coldness_of(sample_row);
  const std::uint64_t seed = mix_seed(sample_row.sampling.seed, sample_row.position);
  float mass = 0.0F;
  TokenId winner = token_of(best);
  float best_score = -__logf(-logf(random_unit(seed, winner)));
  float bar = 1.01F * __expf(-best_score);
  tokens.for_each([&](float logit, TokenId token) {
    const float scaled = (logit - highest) * coldness;
    const float weight = logit >= lowest ? fast_exp(scaled) : 0.0F;
    mass += weight;
    // The noise is -log(1 - u) at most, so most tokens are out before any logarithm is taken.
    if (const float u = random_unit(seed, token); 1.0F - u < weight * bar) {
      if (const float score = scaled - __logf(-logf(u)); score > best_score) {
        winner = token;
        best_score = score;
        bar = 1.01F * __expf(-score);
      }
    }
  });
  return {best_of_block(candidate(best_score, winner)), sum_of_block(mass)};
}

__global__ __launch_bounds__(kThreads) void survey_kernel(const float* logits, int stride, int vocabulary,
                                                          const SampleBatch samples, Survey* surveys) {
  release_next_kernel();
  await_inputs();
  const int index = blockIdx.x / kSurveySlices;
  if (index >= *samples.count) {
    return;
  }
  const SampleRow sample_row = samples.samples[index];
  const int length = round_up(ceil_div(vocabulary, kSurveySlices), 4);
  const int first = blockIdx.x % kSurveySlices * length;
  const RowOfLogits slice{row_of(logits, index, stride), first, min(first + length, vocabulary)};
  Survey survey;
  if (first < vocabulary) {
    const Candidate best = best_of_block(slice.own_best());
    float sum = 0.0F;
    slice.for_each(
        [&](float logit, TokenId) { sum += fabsf(logit) < tamed(INFINITY) ? fast_exp(logit - score_of(best)) : NAN; });
    survey = {score_of(best), token_of(best), sum_of_block(sum)};
    if (is_plain(sample_row, vocabulary)) {
      const Outcome outcome = race(slice, sample_row, best, -INFINITY);
      survey.mass = outcome.mass;
      survey.score = score_of(outcome.winner);
      survey.winner = token_of(outcome.winner);
    }
  }
  if (threadIdx.x == 0) {
    surveys[blockIdx.x] = survey;
  }
}

struct Summary {
  Candidate best;
  float log_sum;  // of exp(logit - the best's); NaN if any logit is not finite
  Outcome plain;  // if the sample is

  __device__ float logprob(float logit) const { return (logit - score_of(best)) - log_sum; }
};

// Each lane brings one slice.
__device__ Summary summarize(const Survey& survey, const SampleRow& sample_row) {
  static_assert(kSurveySlices == 32);
  const bool empty = survey.likeliest < 0;
  const Candidate best = reduce_lanes(empty ? 0 : candidate(survey.highest, survey.likeliest), Max{});
  const float below = empty ? 0.0F : survey.highest - score_of(best);
  const float scaled = below * coldness_of(sample_row);
  const float sum = reduce_lanes(survey.sum * __expf(below), Sum{});
  return {best,
          logf(sum),
          {reduce_lanes(empty ? 0 : candidate(survey.score + scaled, survey.winner), Max{}),
           reduce_lanes(survey.mass * __expf(scaled), Sum{})}};
}

// The k-th largest logit, which is known to be at least `bound`, found a digit at a time.
template <typename Tokens>
__device__ float kth_largest(const Tokens& tokens, int k, float bound) {
  constexpr int kBits = 11;
  __shared__ int counts[1 << kBits];
  __shared__ int2 found;
  static_assert(2 * kThreads == 1 << kBits);
  std::uint32_t prefix = 0;
  std::uint32_t known = 0;
  for (const int shift : {21, 10, 0}) {  // the last digit repeats a known bit
    const int high = (1 << kBits) - 1 - (2 * threadIdx.x);
    counts[high] = 0;
    counts[high - 1] = 0;
    __syncthreads();
    tokens.for_each([&](float logit, TokenId) {
      if (const std::uint32_t bits = ordered_bits(logit); logit >= bound && (bits & known) == prefix) {
        atomicAdd(&counts[(bits >> shift) % (1 << kBits)], 1);
      }
    });
    __syncthreads();
    const int above = scan_block(counts[high] + counts[high - 1]).before;
    if (above < k && k <= above + counts[high] + counts[high - 1]) {
      found = k <= above + counts[high] ? int2{high, k - above} : int2{high - 1, k - above - counts[high]};
    }
    __syncthreads();
    prefix |= static_cast<std::uint32_t>(found.x) << shift;
    known = ~0U << shift;
    k = found.y;
  }
  return from_ordered_bits(prefix);
}

// The nucleus's winner, given the outcome of a race among all of `tokens` that top-k and min-p let through.
template <typename Tokens>
__device__ TokenId apply_top_p(const RowOfLogits& row, const Tokens& tokens, const SampleRow& sample_row,
                               Candidate best, Outcome outcome) {
  const float highest = score_of(best);
  const float coldness = coldness_of(sample_row);
  for (TokenId winner = token_of(outcome.winner);;) {
    const float logit = row.at(winner);
    if (sample_row.sampling.top_p >= 1.0F || logit == highest) {
      return winner;
    }
    float likelier = 0.0F;
    tokens.for_each(
        [&](float other, TokenId) { likelier += other > logit ? fast_exp((other - highest) * coldness) : 0.0F; });
    if (sum_of_block(likelier) < sample_row.sampling.top_p * outcome.mass) {
      return winner;
    }
    winner = token_of(race(tokens, sample_row, best, nextafterf(logit, INFINITY)).winner);
  }
}

__device__ TokenId draw_token(const RowOfLogits& row, Candidate best, Outcome outcome, const SampleRow& sample_row) {
  if (sample_row.sampling.temperature == 0.0F) {
    return token_of(best);
  }
  float lowest = score_of(best) + (sample_row.sampling.temperature * logf(sample_row.sampling.min_p));
  if (has_top_k(sample_row, row.end)) {
    const int k = sample_row.sampling.top_k;
    const Shortlist shortlist(row);
    const float bound = k > Shortlist::kLength * kThreads ? -INFINITY : kth_largest(shortlist, k, -INFINITY);
    lowest = fmaxf(lowest, bound);
    const float left_out = shortlist.likeliest_left_out();
    if (!__syncthreads_or(left_out >= lowest &&
                          fast_exp((left_out - score_of(best)) * coldness_of(sample_row)) > 0.0F)) {
      return apply_top_p(row, shortlist, sample_row, best, race(shortlist, sample_row, best, lowest));
    }
    lowest = fmaxf(lowest, kth_largest(row, k, bound));
  }
  return apply_top_p(row, row, sample_row, best,
                     is_plain(sample_row, row.end) ? outcome : race(row, sample_row, best, lowest));
}

// In the row as it now is. A greedy sample counts as one at temperature 1.
__device__ float processed_logprob(const RowOfLogits& row, Candidate best, const SampleRow& sample_row, TokenId token) {
  const float coldness = sample_row.sampling.temperature == 0.0F ? 1.0F : coldness_of(sample_row);
  float mass = 0.0F;
  row.for_each([&](float logit, TokenId) { mass += fast_exp((logit - score_of(best)) * coldness); });
  return ((row.at(token) - score_of(best)) * coldness) - logf(sum_of_block(mass));
}

// Processes a row in place, and can still tell what the model gave for any token that is not masked.
class ProcessedRow {
 public:
  __device__ ProcessedRow(float* logits, int vocabulary, const SampleRow& sample_row, const SampleBatch& samples)
      : logits_(logits), count_(sample_row.processors.tokens) {
    const LogitsProcessors& processors = sample_row.processors;
    std::uint32_t* mask = samples.processor_words + processors.first_word;
    list_ = reinterpret_cast<TokenAdjustment*>(mask + processors.mask_words);
    last_ = processors.counts_last_sampled ? samples.last_tokens[sample_row.slot] : -1;
    last_logit_ = tamed(logits[max(last_, 0)]);
    __syncthreads();

    bool lists_last = false;
    for (int i = threadIdx.x; i < count_; i += blockDim.x) {
      const TokenAdjustment adjustment = list_[i];
      const float logit = tamed(logits[adjustment.token]);
      logits[adjustment.token] = processors.apply(logit, adjustment, last_);
      list_[i].bias = logit;
      lists_last |= adjustment.token == last_;
    }
    if (!__syncthreads_or(lists_last) && last_ >= 0 && threadIdx.x == 0) {
      logits[last_] = processors.apply(last_logit_, {.token = last_}, last_);
    }
    __syncthreads();
    for (TokenId token = threadIdx.x; processors.mask_words > 0 && token < vocabulary; token += blockDim.x) {
      if (!allows(mask, token)) {
        logits[token] = -INFINITY;
      }
    }
    __syncthreads();
  }

  __device__ float unprocessed(TokenId token) const {
    Candidate listed = 0;
    for (int i = threadIdx.x; i < count_; i += blockDim.x) {
      listed = list_[i].token == token ? candidate(list_[i].bias, token) : listed;
    }
    listed = best_of_block(listed);
    return listed != 0 ? score_of(listed) : token == last_ ? last_logit_ : tamed(logits_[token]);
  }

 private:
  const float* logits_;
  TokenAdjustment* list_;  // with each token's old logit in place of its bias
  int count_;
  TokenId last_;
  float last_logit_;
};

__global__ __launch_bounds__(kThreads) void sample_kernel(float* logits, int stride, int vocabulary,
                                                          const SampleBatch samples, const Survey* surveys) {
  release_next_kernel();
  await_inputs();
  if (blockIdx.x >= *samples.count) {
    return;
  }
  const SampleRow sample_row = samples.samples[blockIdx.x];
  const RowOfLogits row{row_of(logits, blockIdx.x, stride), 0, vocabulary};
  const Summary summary = summarize(surveys[(blockIdx.x * kSurveySlices) + lane_index()], sample_row);
  TopTokens& top = samples.top[blockIdx.x];
  for_likeliest(row, sample_row.sampling.top_logprobs,
                [&](int place, Candidate other) { top[place] = {token_of(other), summary.logprob(score_of(other))}; });
  TokenId token = sample_row.given;
  float logit = 0.0F;
  Candidate best = summary.best;
  if (sample_row.processors.any()) {
    const ProcessedRow processed(row_of(logits, blockIdx.x, stride), vocabulary, sample_row, samples);
    best = best_of_block(row.own_best());
    token = draw_token(row, best, {}, sample_row);
    logit = processed.unprocessed(token);
  } else {
    token = token == kSample ? draw_token(row, best, summary.plain, sample_row) : token;
    logit = row.at(token);
  }
  const float logprob =
      sample_row.is_processed() ? processed_logprob(row, best, sample_row, token) : summary.logprob(logit);
  if (threadIdx.x == 0) {
    samples.chosen[blockIdx.x] = {token, isnan(summary.log_sum) ? NAN : logprob};
  }
}

}  // namespace

void sample(Queue& queue, float* logits, int stride, int vocabulary, const SampleBatch& samples, Survey* surveys,
            bool exact) {
  // A thread's tokens come one after another, so few rows get as many threads as the card holds. But that orders sums.
  const int blocks = kSurveySlices * samples.max_count;
  const int threads = exact ? 2 * kLeastSurveyThreads
                            : std::bit_floor<unsigned>(kThreads * queue.multiprocessors() / std::max(blocks, 1));
  launch<survey_kernel>(queue, {blocks, std::clamp(threads, kLeastSurveyThreads, kThreads)}, logits, stride, vocabulary,
                        samples, surveys);
  launch<sample_kernel>(queue, {samples.max_count, kThreads}, logits, stride, vocabulary, samples, surveys);
}

}  // namespace moebius::cuda
