// Sampling, in a few passes over a row of logits and with no sort of the vocabulary.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/ranking.h"
#include "base/random.h"

namespace moebius::cpu {
namespace {

constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

// The token above `floor` with the best noisy score. `likeliest` is one such token.
TokenId race(std::span<const float> logits, Softmax softmax, float floor, std::uint64_t seed, TokenId likeliest) {
  constexpr float kMostNoise = 17.0F;  // u is at most 1 - 2^-24
  const auto noise = [&](TokenId token) { return -std::log(-std::log(random_unit(seed, token))); };
  TokenId winner = likeliest;
  float best = noise(likeliest);
  const float hopeless = softmax.largest + ((best - kMostNoise) * softmax.temperature);
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= floor || logits[token] < hopeless) {
      continue;
    }
    // The noise is at most -log(1 - u), which the leading ones of u bound. That spares nearly all the logarithms.
    const float scaled = (logits[token] - softmax.largest) / softmax.temperature;
    const auto ones = static_cast<float>(std::countl_one(random_bits(seed, token)));
    if (scaled + ((ones + 1.0F) * std::numbers::ln2_v<float>) >= best && scaled + noise(token) > best) {
      best = scaled + noise(token);
      winner = token;
    }
  }
  return winner;
}

TokenId choose(std::span<const float> logits, float largest, const Draw& draw, std::int32_t* candidates) {
  const Sampling& sampling = draw.sampling;
  const auto likeliest = static_cast<TokenId>(std::ranges::find(logits, largest) - logits.begin());
  if (sampling.temperature == 0.0F) {
    return likeliest;
  }
  float floor = kNoFloor;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    find_likeliest(logits, std::span(candidates, sampling.top_k));
    floor = std::nextafter(logits[candidates[sampling.top_k - 1]], kNoFloor);
  }
  if (sampling.min_p > 0.0F) {
    floor = std::max(floor, std::nextafter(largest + (sampling.temperature * std::log(sampling.min_p)), kNoFloor));
  }
  const Softmax softmax{.largest = largest, .temperature = sampling.temperature};
  const std::uint64_t seed = mix_seed(sampling.seed, draw.position);
  TokenId winner = race(logits, softmax, floor, seed, likeliest);
  if (sampling.top_p < 1.0F && logits[winner] < largest) {
    // Top-p needs no threshold: a winner outside it rules out every token no likelier, and the rest race again.
    const double allowed = sampling.top_p * kernels().weight_above(logits, softmax, floor);
    while (logits[winner] < largest && kernels().weight_above(logits, softmax, logits[winner]) >= allowed) {
      winner = race(logits, softmax, logits[winner], seed, likeliest);
    }
  }
  return winner;
}

// A greedy draw counts as one at temperature 1.
ScoredToken tempered(std::span<const float> logits, float largest, const Sampling& sampling, TokenId token) {
  const Softmax softmax{.largest = largest, .temperature = sampling.temperature == 0.0F ? 1.0F : sampling.temperature};
  const auto log_total = static_cast<float>(std::log(kernels().weight_above(logits, softmax, kNoFloor)));
  return {token, ((logits[token] - largest) / softmax.temperature) - log_total};
}

void edit(std::span<float> logits, const Draw& draw, const Draws& draws) {
  const LogitEdits& edits = draw.edits;
  const std::uint32_t* mask = draws.edit_words + edits.first_word;
  const std::span list(reinterpret_cast<const TokenEdit*>(mask + edits.mask_words), edits.tokens);
  const TokenId last = edits.counts_last_sampled ? draws.last_tokens[draw.seat] : -1;
  const auto apply = [&](const TokenEdit& edit) {
    logits[edit.token] = comparable(edits.apply(logits[edit.token], edit, last));
  };
  std::ranges::for_each(list, apply);
  if (last >= 0 && std::ranges::find(list, last, &TokenEdit::token) == list.end()) {
    apply({.token = last});
  }
  for (TokenId token = 0; edits.mask_words > 0 && token < std::ssize(logits); ++token) {
    logits[token] = allows(mask, token) ? logits[token] : comparable(-INFINITY);
  }
}

}  // namespace

void CpuOps::sample(float* logits, const Draws& draws) {
  const Dimensions& dimensions = rank_.dimensions;
  rank_.team.run(draws.max_count == 0 ? 0 : *draws.count, [&](int index, int thread) {
    const Scratch& scratch = rank_.workspace.scratch[thread];
    const Draw& draw = draws.draws[index];
    const std::span row(scratch.row, dimensions.vocabulary);
    const float* raw = row_of(logits, index, std::ptrdiff_t{dimensions.ranks} * dimensions.vocabulary_shard);
    std::transform(raw, raw + row.size(), row.begin(), comparable);

    const float largest = kernels().largest(row);
    const bool is_broken =
        std::ranges::count_if(row, [](float logit) { return std::abs(logit) == comparable(INFINITY); }) > 0;
    const auto log_total = static_cast<float>(std::log(kernels().weight_above(row, {.largest = largest}, kNoFloor)));
    const auto scored = [&](TokenId token) { return ScoredToken{token, comparable(raw[token]) - largest - log_total}; };
    if (draw.sampling.top_logprobs > 0) {
      const std::span top(scratch.candidates, std::min(draw.sampling.top_logprobs, dimensions.vocabulary));
      find_likeliest(row, top);
      std::ranges::transform(top, draws.top[index].begin(), scored);
    }
    if (draw.edits.any()) {
      edit(row, draw, draws);
    }
    const float edited_largest = draw.edits.any() ? kernels().largest(row) : largest;
    const TokenId token = draw.given == kSample ? choose(row, edited_largest, draw, scratch.candidates) : draw.given;
    draws.chosen[index] = draw.is_tempered() ? tempered(row, edited_largest, draw.sampling, token) : scored(token);
    if (is_broken) {
      draws.chosen[index].logprob = NAN;
    }
  });
}

}  // namespace moebius::cpu
