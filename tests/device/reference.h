// Test data, plain scalar arithmetic on it, and a comparison that says where results differ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/rig.h"

namespace moebius {

using Floats = std::vector<float>;
using Indices = std::vector<std::int32_t>;

inline constexpr Bf16 kNan{0xFFFF};

Floats widen(std::span<const Bf16> values);
std::vector<Bf16> narrow(std::span<const float> values);

template <typename T>
std::span<const T> row_of(const std::vector<T>& rows, std::size_t row, std::size_t columns) {
  return std::span(rows).subspan(row * columns, columns);
}

float logistic(float x);
float dot(std::span<const float> a, std::span<const float> b);
void add_scaled(float factor, std::span<const float> addend, std::span<float> sum);
void append(std::span<const float> values, Floats& all);

// In [0, bound).
int random_below(int bound, std::uint64_t seed, int index);
// 0 to count - 1 in a random order.
Indices shuffled(int count, std::uint64_t seed);

// Random BF16 values with the given standard deviation. They repeat with a prime period, so that a huge tensor
// costs no more than a small one and its rows still all differ.
class Tensor {
 public:
  Tensor(std::uint64_t seed, int rows, int columns, float deviation = 1.0F);
  Tensor(Floats values, int columns);
  static Tensor identity(int size);

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] std::span<const float> row(int row) const;
  [[nodiscard]] std::vector<Bf16> bits(Range rows) const;
  [[nodiscard]] std::vector<Bf16> bits() const { return bits({0, rows_}); }

  // x * transpose(rows of this).
  [[nodiscard]] Floats apply(std::span<const float> x, Range rows) const;
  [[nodiscard]] Floats apply(std::span<const float> x) const { return apply(x, {0, rows_}); }

  // On the device, with `margin` columns of NaN on either side.
  [[nodiscard]] Matrix put(Rig& rig, int margin = 0) const;

 private:
  int rows_;
  int columns_;
  std::size_t period_;
  Floats values_;
};

// Rows drawn from a few kinds, so that every row of a large step can be checked against a few references.
class Inputs {
 public:
  // As many kinds as are cheap, for a reference that takes this many multiplications for each.
  Inputs(int hidden, double products_per_kind);
  explicit Inputs(Tensor kinds) : kinds_(std::move(kinds)) {}

  [[nodiscard]] int kinds() const { return kinds_.rows(); }
  [[nodiscard]] std::span<const float> of_kind(int kind) const { return kinds_.row(kind); }
  [[nodiscard]] Indices sample_kinds(int rows, std::uint64_t seed) const;
  // A negative kind gives a row of NaN.
  [[nodiscard]] std::vector<Bf16> bits(const Indices& kinds) const;
  // The product of each kind with `weights`.
  [[nodiscard]] std::vector<Floats> project(const Tensor& weights) const;

 private:
  Tensor kinds_;
};

// An RMSNorm with random weights.
class TestNorm {
 public:
  TestNorm(Rig& rig, int size, std::uint64_t seed, float offset = 0.0F);

  [[nodiscard]] Norm on(int rank = 0) const { return {buffer_.on(rank), kEpsilon, offset_}; }
  [[nodiscard]] Floats apply(std::span<const float> x) const;

 private:
  static constexpr float kEpsilon = 0.05F;  // large enough to be missed
  Tensor weights_;
  Buffer<Bf16> buffer_;
  float offset_;
};

// The sums that a branch stands for, as [rows][hidden].
Floats read_branch(Rig& rig, const Branch& branch, int rows);

// A value may be off by these shares of itself and of its row's root mean square, added together.
struct Tolerance {
  float of_value = 0.0F;
  float of_row = 0.0F;
};

inline constexpr Tolerance kExact;
inline constexpr Tolerance kFloatSums{.of_value = 1e-5F, .of_row = 2e-4F};
// BF16 rounds by up to 2^-8. Errors made before a sum come out as a share of the row.
inline constexpr Tolerance kRoundedOnce{.of_value = 0.004F, .of_row = 1e-4F};
inline constexpr Tolerance kRoundedTerms{.of_value = 0.008F, .of_row = 0.015F};
inline constexpr Tolerance kRoundedStages{.of_value = 0.008F, .of_row = 0.04F};

// Collects wrong values, and fails the test once, with a summary, when it goes out of scope.
class Comparison {
 public:
  Comparison(std::string what, Tolerance tolerance) : what_(std::move(what)), tolerance_(tolerance) {}
  ~Comparison();
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  // A NaN that is expected must be there.
  void row(int row, std::span<const float> expected, std::span<const float> actual);

 private:
  std::string what_;
  Tolerance tolerance_;
  int rows_ = 0;
  std::size_t wrong_values_ = 0;
  std::size_t nans_ = 0;
  std::size_t zeros_ = 0;
  double worst_ = 0.0;
  std::string first_;
  Indices wrong_rows_;
  Indices wrong_columns_;  // of the first wrong row
};

void expect_rows(const std::string& what, const Floats& expected, const Floats& actual, int columns,
                 Tolerance tolerance);
void expect_same_bytes(const std::string& what, std::span<const std::byte> expected, std::span<const std::byte> actual,
                       std::size_t row_bytes);

template <typename T>
void expect_same(const std::string& what, const std::vector<T>& expected, const std::vector<T>& actual,
                 std::size_t columns) {
  expect_same_bytes(what, std::as_bytes(std::span(expected)), std::as_bytes(std::span(actual)), columns * sizeof(T));
}

// Such as "rows 3, hidden 64". Lighter to compile than std::format in every file.
std::string describe(std::initializer_list<std::pair<const char*, std::int64_t>> fields);

}  // namespace moebius
