#include "device/blocks.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace moebius {
namespace {

float inverse_root(int size) { return 1.0F / std::sqrt(static_cast<float>(size)); }

// Distinct experts for one row.
Indices choose_row(const Dimensions& dimensions, Traffic routing, std::uint64_t seed) {
  const int per_row = dimensions.experts_per_token;
  Indices experts =
      shuffled(routing == Traffic::kSkewed || routing == Traffic::kFar ? std::min(per_row + 1, dimensions.experts)
                                                                       : dimensions.experts,
               seed);
  experts.resize(per_row);
  const bool is_empty = random_below(4, seed, per_row) == 0;
  for (int i = 0; i < per_row; ++i) {
    if (routing == Traffic::kSkewed) {
      experts[i] = dimensions.experts - 1 - experts[i];
    } else if (routing == Traffic::kFar) {
      experts[i] = (dimensions.experts - (4 * experts[i])) % dimensions.experts;
    } else if (routing == Traffic::kScarce
                   ? random_below(100, seed, 0) > 0
                   : routing == Traffic::kSparse && (is_empty || random_below(3, seed, i) > 0)) {
      experts[i] = -1;
    }
  }
  return experts;
}

}  // namespace

TestExperts::TestExperts(const Dimensions& dimensions, int width)
    : dimensions_(dimensions),
      width_(width),
      inputs_(dimensions.hidden, 3.0 * dimensions.experts * width * dimensions.hidden),
      gate_(1, dimensions.experts * width, dimensions.hidden, 2.0F * inverse_root(dimensions.hidden)),
      up_(2, dimensions.experts * width, dimensions.hidden, inverse_root(dimensions.hidden)),
      down_(3, dimensions.experts * width, dimensions.hidden, inverse_root(width)) {}

Choices choose_experts(const Dimensions& dimensions, const Inputs& inputs, int rows, Traffic routing,
                       std::uint64_t seed) {
  Choices choices{.kinds = inputs.sample_kinds(rows, seed)};
  for (int row = 0; row < rows; ++row) {
    const Indices experts = choose_row(dimensions, routing, mix_seed(seed, row));
    if (std::ranges::max(experts) < 0) {
      choices.kinds[row] = -1;
    }
    for (const std::int32_t expert : experts) {
      choices.experts.push_back(expert);
      choices.weights.push_back(0.25F + random_unit(mix_seed(seed, 0), choices.experts.size()));
    }
  }
  return choices;
}

void TestExperts::write(int expert, const Buffer<Bf16>& buffer, std::size_t spacing, int rank, int index) const {
  std::size_t first = index * matrix_size();
  for (const Tensor* tensor : {&gate_, &up_, &down_}) {
    buffer.write(tensor->bits({expert * width_, width_}), rank, first);
    first += spacing;
  }
}

const Floats& TestExperts::output(int kind, int expert) {
  Floats& output = outputs_[{kind, expert}];
  if (output.empty()) {
    output.resize(dimensions_.hidden);
    const Range intermediate{expert * width_, width_};
    const Floats gate = gate_.apply(inputs_.of_kind(kind), intermediate);
    const Floats up = up_.apply(inputs_.of_kind(kind), intermediate);
    for (int j = 0; j < width_; ++j) {
      const float activation = gate[j] / (1.0F + std::exp(-gate[j])) * up[j];
      std::ranges::transform(output, down_.row(intermediate.first + j), output.begin(),
                             [activation](float sum, float weight) { return sum + (activation * weight); });
    }
  }
  return output;
}

Floats TestExperts::apply(const Choices& choices) {
  Floats sums(choices.kinds.size() * dimensions_.hidden);
  for (std::size_t choice = 0; choice < choices.experts.size(); ++choice) {
    if (choices.experts[choice] >= 0) {
      const std::size_t row = choice / dimensions_.experts_per_token;
      const std::span sum(&sums[row * dimensions_.hidden], dimensions_.hidden);
      std::ranges::transform(
          sum, output(choices.kinds[row], choices.experts[choice]), sum.begin(),
          [weight = choices.weights[choice]](float old, float term) { return old + (weight * term); });
    }
  }
  return sums;
}

RoutedBuffers::RoutedBuffers(Rig& rig, int max_rows)
    : inputs_(rig.poisoned<Bf16>(max_rows, rig.dimensions().hidden)),
      experts_(rig.poisoned<std::int32_t>(max_rows, rig.dimensions().experts_per_token)),
      weights_(rig.poisoned<float>(max_rows, rig.dimensions().experts_per_token)) {}

void RoutedBuffers::write(const Inputs& inputs, const Choices& choices, int rank) const {
  inputs_.write(inputs.bits(choices.kinds), rank);
  experts_.write(choices.experts, rank);
  weights_.write(choices.weights, rank);
}

TestHidden::TestHidden(Rig& rig, int max_rows)
    : rig_(&rig),
      width_(rig.dimensions().hidden),
      norm_(rig, width_, max_rows, 1.0F),
      residual_(rig.reserve<float>(max_rows, width_)),
      normed_(rig.reserve<Bf16>(max_rows, width_)) {}

void TestHidden::reset(std::uint64_t seed) {
  start_.resize(residual_.size());
  for (std::size_t i = 0; i < start_.size(); ++i) {
    start_[i] = random_unit(mix_seed(seed, 0), i) - 0.5F;
  }
  for (int rank = 0; rank < rig_->ranks(); ++rank) {
    residual_.write(start_, rank);
  }
  normed_.poison();
}

AddNorm TestHidden::step(const Branch& branch, int rank, int rows) const {
  return {.hidden = {residual_.on(rank), normed_.on(rank), rows},
          .branch = branch,
          .scale = kScale,
          .norm = norm_.on(rank)};
}

void TestHidden::expect_added(const Floats& added, int times, int rank, Tolerance tolerance) const {
  Floats expected = start_;
  for (std::size_t i = 0; i < added.size(); ++i) {
    expected[i] += static_cast<float>(times) * kScale * added[i];
  }
  expect_rows(describe({{"residual of rank", rank}}), expected, residual(rank), width_, tolerance);
  expect_normed(rank, static_cast<int>(added.size() / width_));
}

void TestHidden::expect_normed(int rank, int rows) const {
  const Floats residual = residual_.read(rank);
  Floats expected(residual.size(), to_float(kNan));
  for (int row = 0; row < rows; ++row) {
    std::ranges::copy(norm_.apply(row_of(residual, row, width_)), &expected[std::size_t{1} * row * width_]);
  }
  expect_rows(describe({{"norm of the device's own residual on rank", rank}}), expected, widen(normed_.read(rank)),
              width_, kRoundedOnce);
}

void TestHidden::expect_same_on_all_ranks() const {
  const Floats residual = residual_.read();
  const std::vector<Bf16> normed = normed_.read();
  for (int rank = 1; rank < rig_->ranks(); ++rank) {
    expect_same(describe({{"residual of rank 0 against rank", rank}}), residual, residual_.read(rank), width_);
    expect_same(describe({{"normed of rank 0 against rank", rank}}), normed, normed_.read(rank), width_);
  }
}

namespace {

// On one node the sum is exact. A node's sum crosses the network in BF16, and where two of them cancel, that rounding
// is all that is left. So across nodes the reference rounds wherever the exchange must.
Floats sum_over_ranks(const std::vector<Floats>& by_rank, const Topology& topology) {
  const auto as_sent = [&](const Floats& sums) { return topology.nodes() > 1 ? widen(narrow(sums)) : sums; };
  Floats total(by_rank[0].size());
  for (int node = 0; node < topology.nodes(); ++node) {
    Floats of_node(total.size());
    const Range ranks = topology.ranks_of_node(node);
    for (int rank = ranks.first; rank < ranks.end(); ++rank) {
      add_scaled(1.0F, as_sent(by_rank[rank]), of_node);
    }
    add_scaled(1.0F, as_sent(of_node), total);
  }
  return total;
}

}  // namespace

TestBranch::TestBranch(Rig& rig, int rows, int terms_per_row)
    : rig_(&rig),
      terms_per_row_(terms_per_row),
      extras_per_row_(std::max(terms_per_row - 7, 0)),
      terms_(rig.reserve<Bf16>(std::size_t{1} * rows * terms_per_row, rig.dimensions().hidden)),
      extras_(rig.reserve<Bf16>(std::size_t{1} * rows * extras_per_row_, rig.dimensions().hidden)),
      present_(rig.reserve<std::int32_t>(rows, terms_per_row)) {}

Floats TestBranch::reset(std::uint64_t seed) const {
  const int width = rig_->dimensions().hidden;
  const int count = static_cast<int>(present_.size());
  const Tensor values(seed, count * rig_->ranks(), width);
  const int extra_count = count / terms_per_row_ * extras_per_row_;
  std::vector by_rank(rig_->ranks(), Floats(terms_.size() / terms_per_row_));
  for (int rank = 0; rank < rig_->ranks(); ++rank) {
    Floats& sums = by_rank[rank];
    std::vector<Bf16> terms = values.bits({rank * count, count});
    Indices present(count);
    for (int term = 0; term < count; ++term) {
      present[term] = terms_per_row_ == 1 ? 0 : random_below(4, seed, (rank * count) + term) - 1;
      if (present[term] < 0) {
        std::fill_n(&terms[std::size_t{1} * term * width], width, kNan);
      } else {
        const std::span sum(&sums[std::size_t{1} * (term / terms_per_row_) * width], width);
        std::ranges::transform(sum, values.row((rank * count) + term), sum.begin(), std::plus());
      }
    }
    terms_.write(terms, rank);
    present_.write(present, rank);

    const Tensor extras(mix_seed(seed, rank), extra_count, width);
    extras_.write(extras.bits(), rank);
    for (int extra = 0; extra < extra_count; ++extra) {
      const std::span sum(&sums[std::size_t{1} * (extra / extras_per_row_) * width], width);
      std::ranges::transform(sum, extras.row(extra), sum.begin(), std::plus());
    }
  }
  return sum_over_ranks(by_rank, rig_->backend().topology());
}

Branch TestBranch::on(int rank) const {
  const Branch own{.terms = terms_.on(rank),
                   .present = terms_per_row_ > 1 ? present_.on(rank) : nullptr,
                   .terms_per_row = terms_per_row_};
  return own.plus({.terms = extras_.on(rank), .terms_per_row = extras_per_row_}, rig_->dimensions().hidden);
}

}  // namespace moebius
