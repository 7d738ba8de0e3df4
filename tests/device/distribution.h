// Rows of logits, and sampling's definition worked out in double over a sorted vocabulary.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "base/random.h"
#include "device/reference.h"

namespace moebius {

enum class Logits : std::uint8_t { kPeaked, kFlat, kTied, kFew };

inline Floats make_logits(Logits kind, int vocabulary) {
  Floats logits(vocabulary);
  for (int token = 0; token < vocabulary; ++token) {
    const float tail = -std::log(random_unit(mix_seed(vocabulary, static_cast<int>(kind)), token));
    if (kind == Logits::kPeaked) {
      logits[token] = (1.5F * tail) - 9.0F;
    } else if (kind == Logits::kFew) {  // as after a mask, and side by side, as digits are
      logits[token] = token >= 15 && token < 40 ? tail : -200.0F;
    } else {
      logits[token] = kind == Logits::kFlat ? -0.1F * tail : std::min(std::floor(tail), 4.0F) - 1.0F;
    }
  }
  return logits;
}

class Distribution {
 public:
  explicit Distribution(const Floats& logits) : logits_(logits), order_(logits.size()), places_(logits.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](TokenId token) { return logits[token]; });
    for (int place = 0; const TokenId token : order_) {
      places_[token] = place++;
    }
    log_total_ = logits[order_[0]] + std::log(weight_of_first(order_.size(), 1.0));
  }

  [[nodiscard]] TokenId at_place(int place) const { return order_[place]; }
  [[nodiscard]] int place_of(TokenId token) const { return places_.at(token); }

  void expect_logprob(const TokenLogprob& chosen) const {
    ASSERT_TRUE(chosen.token >= 0 && chosen.token < std::ssize(logits_)) << "token " << chosen.token;
    EXPECT_NEAR(chosen.logprob, logits_[chosen.token] - log_total_, kLogprobError);
  }

  void expect_processed_logprob(const Sampling& sampling, const TokenLogprob& chosen) const {
    const double temperature = sampling.temperature == 0.0F ? 1.0 : sampling.temperature;
    EXPECT_NEAR(chosen.logprob,
                scaled(chosen.token, temperature) - std::log(weight_of_first(order_.size(), temperature)),
                kLogprobError);
  }

  void expect_chosen(const SampleRow& sample_row, const TokenLogprob& chosen) const {
    if (sample_row.given != kSample || sample_row.sampling.temperature == 0.0F) {
      EXPECT_EQ(chosen.token, sample_row.given != kSample ? sample_row.given : order_[0]);
      return;
    }
    // Rounding may move the edges of top-p and min-p a little, and swap two scores that are nearly equal.
    const std::size_t place = places_.at(chosen.token);
    EXPECT_LT(place, allowed(sample_row.sampling, 1e-4)) << "token " << chosen.token << " is not allowed";
    const TokenId winner = std::ranges::max(std::span(order_).first(allowed(sample_row.sampling, -1e-4)), {},
                                            [&](TokenId token) { return score(sample_row, token); });
    EXPECT_GE(score(sample_row, chosen.token), score(sample_row, winner) - 1e-3)
        << "chose " << chosen.token << ", at place " << place << " by logit, rather than " << winner;
  }

  void expect_top(int count, const TopTokens& top) const {
    for (int i = 0; i < count; ++i) {
      ASSERT_EQ(top[i].token, order_[i]) << "top token " << i;
      ASSERT_NEAR(top[i].logprob, logits_[order_[i]] - log_total_, kLogprobError) << "top token " << i;
    }
  }

  // How many of the likeliest tokens may be chosen.
  [[nodiscard]] std::size_t allowed(const Sampling& sampling, double slack) const {
    const std::size_t by_top_k =
        sampling.top_k > 0 ? with_ties(std::min<std::size_t>(sampling.top_k, order_.size())) : order_.size();
    const auto passes_min_p = [&](TokenId token) {
      return std::exp(scaled(token, sampling.temperature)) >= std::min(sampling.min_p * (1.0 - slack), 1.0);
    };
    const auto kept =
        std::min<std::size_t>(by_top_k, std::ranges::partition_point(order_, passes_min_p) - order_.begin());
    if (sampling.top_p >= 1.0F) {
      return kept;
    }
    double left = (sampling.top_p + slack) * weight_of_first(kept, sampling.temperature);
    std::size_t count = 0;
    while (count < kept && (count == 0 || left > 0.0)) {
      left -= std::exp(scaled(order_[count++], sampling.temperature));
    }
    return with_ties(count);
  }

  // At a temperature, among so many of the likeliest tokens.
  void expect_among(std::size_t count, double temperature, std::span<const TokenLogprob> entries) const {
    const double log_total = std::log(weight_of_first(count, temperature));
    for (const auto [token, logprob] : entries) {
      ASSERT_TRUE(token >= 0 && token < std::ssize(logits_)) << "token " << token;
      if (places_[token] < static_cast<int>(count)) {
        ASSERT_NEAR(logprob, scaled(token, temperature) - log_total, kLogprobError) << "token " << token;
      } else {
        ASSERT_EQ(logprob, -INFINITY) << "token " << token;
      }
    }
  }

 private:
  static constexpr double kLogprobError = 2e-4;

  [[nodiscard]] double scaled(TokenId token, double temperature) const {
    return (double{logits_[token]} - logits_[order_[0]]) / temperature;
  }

  [[nodiscard]] double weight_of_first(std::size_t count, double temperature) const {
    double total = 0.0;
    for (const TokenId token : std::span(order_).first(count)) {
      total += std::exp(scaled(token, temperature));
    }
    return total;
  }

  [[nodiscard]] double score(const SampleRow& sample_row, TokenId token) const {
    const double unit = random_unit(mix_seed(sample_row.sampling.seed, sample_row.position), token);
    return scaled(token, sample_row.sampling.temperature) - std::log(-std::log(unit));
  }

  // `count`, or more if that would part equal logits.
  [[nodiscard]] std::size_t with_ties(std::size_t count) const {
    while (count < order_.size() && logits_[order_[count]] == logits_[order_[count - 1]]) {
      ++count;
    }
    return count;
  }

  Floats logits_;
  Indices order_;
  Indices places_;
  double log_total_ = 0.0;
};

}  // namespace moebius
