#include "device/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <random>
#include <sstream>

#include "base/random.h"

namespace moebius {
namespace {

constexpr std::size_t kPeriod = 262'139;

float root_mean_square(std::span<const float> values) {
  return static_cast<float>(std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                                      static_cast<double>(values.size())));
}

// Such as "0-15, 32, 48-63".
std::string as_runs(const Indices& indices) {
  constexpr int kMostRuns = 12;
  std::ostringstream text;
  std::size_t i = 0;
  for (int runs = 0; i < indices.size() && runs < kMostRuns; ++runs, ++i) {
    const std::size_t first = i;
    while (i + 1 < indices.size() && indices[i + 1] == indices[i] + 1) {
      ++i;
    }
    text << (runs > 0 ? ", " : "") << indices[first];
    if (i > first) {
      text << '-' << indices[i];
    }
  }
  if (i < indices.size()) {
    text << " ... " << indices.back();
  }
  return text.str();
}

}  // namespace

Floats widen(std::span<const Bf16> values) {
  Floats wide(values.size());
  std::ranges::transform(values, wide.begin(), to_float);
  return wide;
}

std::vector<Bf16> narrow(std::span<const float> values) {
  std::vector<Bf16> bits(values.size());
  std::ranges::transform(values, bits.begin(), to_bf16);
  return bits;
}

float logistic(float x) { return 1.0F / (1.0F + std::exp(-x)); }

// The references spend most of their time here. Separate sums let the compiler use vectors.
float dot(std::span<const float> a, std::span<const float> b) {
  std::array<float, 16> sums{};
  std::size_t done = 0;
  for (; done + sums.size() <= a.size(); done += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += a[done + i] * b[done + i];
    }
  }
  const auto rest = a.subspan(done);
  return std::transform_reduce(rest.begin(), rest.end(), b.subspan(done).begin(),
                               std::reduce(sums.begin(), sums.end()));
}

void add_scaled(float factor, std::span<const float> addend, std::span<float> sum) {
  std::ranges::transform(sum, addend, sum.begin(), [factor](float x, float y) { return x + (factor * y); });
}

void append(std::span<const float> values, Floats& all) { all.insert(all.end(), values.begin(), values.end()); }

int random_below(int bound, std::uint64_t seed, int index) {
  return static_cast<int>(mix_seed(mix_seed(seed, 0), index) % bound);
}

Indices shuffled(int count, std::uint64_t seed) {
  Indices order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(mix_seed(seed, 0)));
  return order;
}

Tensor::Tensor(std::uint64_t seed, int rows, int columns, float deviation)
    : rows_(rows),
      columns_(columns),
      period_(kPeriod),
      values_(std::min(std::size_t{1} * rows * columns, kPeriod + columns)) {
  const float spread = deviation * std::numbers::sqrt3_v<float>;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    values_[i] = to_float(to_bf16(spread * ((2.0F * random_unit(mix_seed(seed, 0), i % kPeriod)) - 1.0F)));
  }
}

Tensor::Tensor(Floats values, int columns)
    : rows_(static_cast<int>(values.size()) / columns),
      columns_(columns),
      period_(values.size()),
      values_(std::move(values)) {}

Tensor Tensor::identity(int size) {
  Tensor tensor(0, size, size);
  tensor.period_ = size + 1;
  tensor.values_.assign(tensor.period_ + size, 0.0F);
  tensor.values_[0] = tensor.values_[tensor.period_] = 1.0F;
  return tensor;
}

std::span<const float> Tensor::row(int row) const {
  return std::span(values_).subspan(std::size_t{1} * row * columns_ % period_, columns_);
}

std::vector<Bf16> Tensor::bits(Range rows) const {
  std::vector<Bf16> bits(std::size_t{1} * rows.count * columns_);
  auto next = bits.begin();
  for (int r = rows.first; r < rows.end(); ++r) {
    next = std::ranges::transform(row(r), next, [](float value) { return to_bf16(value); }).out;
  }
  return bits;
}

Floats Tensor::apply(std::span<const float> x, Range rows) const {
  Floats y(rows.count);
  for (int r = 0; r < rows.count; ++r) {
    y[r] = dot(x, row(rows.first + r));
  }
  return y;
}

Matrix Tensor::put(Rig& rig, int margin) const {
  const int stride = columns_ + (2 * margin);
  std::vector<Bf16> padded(std::size_t{1} * rows_ * stride, kNan);
  for (int r = 0; r < rows_; ++r) {
    std::ranges::copy(bits({r, 1}), &padded[(std::size_t{1} * r * stride) + margin]);
  }
  return {.data = rig.put(padded).on() + margin, .rows = rows_, .columns = columns_, .stride = stride};
}

Inputs::Inputs(int hidden, double products_per_kind)
    : kinds_(hidden, static_cast<int>(std::clamp(1e8 / products_per_kind, 3.0, 61.0)), hidden) {}

Indices Inputs::sample_kinds(int rows, std::uint64_t seed) const {
  // Neighbours differ, since a slip by one row is the likeliest.
  Indices drawn(rows);
  int kind = 0;
  for (int row = 0; row < rows; ++row) {
    kind = drawn[row] = (kind + 1 + random_below(kinds() - 1, seed, row)) % kinds();
  }
  return drawn;
}

std::vector<Bf16> Inputs::bits(const Indices& kinds) const {
  std::vector<Bf16> rows(kinds.size() * kinds_.columns(), kNan);
  for (std::size_t row = 0; row < kinds.size(); ++row) {
    if (kinds[row] >= 0) {
      std::ranges::copy(kinds_.bits({kinds[row], 1}), &rows[row * kinds_.columns()]);
    }
  }
  return rows;
}

std::vector<Floats> Inputs::project(const Tensor& weights) const {
  std::vector<Floats> products(kinds());
  for (int kind = 0; kind < kinds(); ++kind) {
    products[kind] = weights.apply(of_kind(kind));
  }
  return products;
}

TestNorm::TestNorm(Rig& rig, int size, std::uint64_t seed, float offset)
    : weights_(seed, 1, size), buffer_(rig.put(weights_.bits())), offset_(offset) {}

Floats TestNorm::apply(std::span<const float> x) const {
  const float rms = root_mean_square(x);
  Floats y(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    y[i] = x[i] / std::sqrt((rms * rms) + kEpsilon) * (weights_.row(0)[i] + offset_);
  }
  return y;
}

Floats read_branch(Rig& rig, const Branch& branch, int rows) {
  const std::size_t hidden = rig.dimensions().hidden;
  const std::size_t count = std::size_t{1} * rows * branch.terms_per_row;
  const std::vector<Bf16> terms = download(rig.device(), branch.terms, count * hidden);
  const Indices present = branch.present != nullptr ? download(rig.device(), branch.present, count) : Indices(count);
  Floats sums(rows * hidden);
  for (std::size_t term = 0; term < count; ++term) {
    float* sum = &sums[term / branch.terms_per_row * hidden];
    for (std::size_t i = 0; present[term] >= 0 && i < hidden; ++i) {
      sum[i] += to_float(terms[(term * hidden) + i]);
    }
  }
  if (branch.extras_per_row > 0 && rows > 0) {
    const std::size_t stride = branch.extras_stride;
    const std::size_t length = branch.extras_per_row * hidden;
    const std::vector<Bf16> extras = download(rig.device(), branch.extras, ((rows - 1) * stride) + length);
    for (int row = 0; row < rows; ++row) {
      for (std::size_t i = 0; i < length; ++i) {
        sums[(row * hidden) + (i % hidden)] += to_float(extras[(row * stride) + i]);
      }
    }
  }
  return sums;
}

void Comparison::row(int row, std::span<const float> expected, std::span<const float> actual) {
  const float rms = root_mean_square(expected);
  const std::size_t wrong_before = wrong_values_;
  for (int column = 0; column < std::ssize(expected); ++column) {
    const float want = expected[column];
    const float got = actual[column];
    const float error = std::abs(got - want);
    if (got == want || error <= (tolerance_.of_value * std::abs(want)) + (tolerance_.of_row * rms) ||
        (std::isnan(want) && std::isnan(got))) {
      continue;
    }
    if (wrong_values_++ == 0) {
      first_ = (testing::Message() << "row " << row << ", column " << column << ": expected " << want << ", got " << got
                                   << ", off by " << error / rms << " of the row's RMS")
                   .GetString();
    }
    if (wrong_rows_.empty()) {
      wrong_columns_.push_back(column);
    }
    nans_ += std::isnan(got) ? 1 : 0;
    zeros_ += got == 0.0F ? 1 : 0;
    worst_ = std::fmax(worst_, error / rms);
  }
  ++rows_;
  if (wrong_values_ > wrong_before) {
    wrong_rows_.push_back(row);
  }
}

Comparison::~Comparison() {
  if (wrong_values_ > 0) {
    ADD_FAILURE() << what_ << ": " << wrong_values_ << " wrong values (" << nans_ << " NaN, " << zeros_ << " zero) in "
                  << wrong_rows_.size() << " of " << rows_ << " rows checked; the worst is off by " << worst_
                  << " of its row's RMS\n  first: " << first_ << "\n  wrong rows: " << as_runs(wrong_rows_)
                  << "\n  wrong columns of the first: " << as_runs(wrong_columns_);
  }
}

void expect_rows(const std::string& what, const Floats& expected, const Floats& actual, int columns,
                 Tolerance tolerance) {
  ASSERT_EQ(expected.size(), actual.size()) << what;
  Comparison comparison(what, tolerance);
  for (int row = 0; row < std::ssize(expected) / columns; ++row) {
    comparison.row(row, row_of(expected, row, columns), row_of(actual, row, columns));
  }
}

void expect_same_bytes(const std::string& what, std::span<const std::byte> expected, std::span<const std::byte> actual,
                       std::size_t row_bytes) {
  ASSERT_EQ(expected.size(), actual.size()) << what;
  Indices wrong_rows;
  for (std::size_t first = 0; first < expected.size(); first += row_bytes) {
    if (std::memcmp(&expected[first], &actual[first], row_bytes) != 0) {
      wrong_rows.push_back(static_cast<int>(first / row_bytes));
    }
  }
  if (!wrong_rows.empty()) {
    const auto [want, got] = std::ranges::mismatch(expected, actual);
    ADD_FAILURE() << what << ": " << wrong_rows.size() << " of " << expected.size() / row_bytes
                  << " rows differ: " << as_runs(wrong_rows) << "\n  first at byte "
                  << (want - expected.begin()) % row_bytes << " of " << row_bytes << ": expected "
                  << std::to_integer<int>(*want) << ", got " << std::to_integer<int>(*got);
  }
}

std::string describe(std::initializer_list<std::pair<const char*, std::int64_t>> fields) {
  std::string text;
  for (const auto& [name, value] : fields) {
    text += (text.empty() ? "" : ", ") + std::string(name) + " " + std::to_string(value);
  }
  return text;
}

}  // namespace moebius
