// The halves of a layer that both operations and exchanges are tested on, each with its reference.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "device/reference.h"

namespace moebius {

enum class Traffic : std::uint8_t {
  kUniform,
  kSkewed,  // a few experts get every token, and most get none
  kSparse,  // most choices are -1, as after a dispatch, and so are some whole rows
  kFar,     // only the first expert and a few of the last, all multiples of 4
  kScarce,  // one row in a hundred has any expert
};

struct ExpertShape {
  int hidden = 0;
  int experts = 0;
  int per_token = 0;
  int width = 64;

  [[nodiscard]] Dimensions dimensions() const {
    Dimensions dimensions = small_dimensions();
    dimensions.hidden = hidden;
    dimensions.experts = experts;
    dimensions.experts_per_token = per_token;
    dimensions.expert_width = width;
    return dimensions;
  }

  [[nodiscard]] std::string with_rows(int rows) const {
    return describe(
        {{"rows", rows}, {"hidden", hidden}, {"experts", experts}, {"per token", per_token}, {"width", width}});
  }
};

struct Choices {
  Indices kinds;  // of each row's input; -1, for NaN, where a row has no expert
  Indices experts;
  Floats weights;
};

Choices choose_experts(const Dimensions& dimensions, const Inputs& inputs, int rows, Traffic routing,
                       std::uint64_t seed);

class TestExperts {
 public:
  TestExperts(const Dimensions& dimensions, int width);

  [[nodiscard]] const Inputs& inputs() const { return inputs_; }
  [[nodiscard]] Choices choose(int rows, Traffic routing, std::uint64_t seed) const {
    return choose_experts(dimensions_, inputs_, rows, routing, seed);
  }

  // Writes an expert's three matrices, `spacing` elements apart, at `index` of the arrays that start `buffer`.
  void write(int expert, const Buffer<Bf16>& buffer, std::size_t spacing, int rank, int index) const;
  // `count` experts that were written so.
  [[nodiscard]] ExpertWeights view(const Bf16* gate, std::size_t spacing, int count) const {
    const auto matrix = [&](const Bf16* data) { return Matrix{data, width_, dimensions_.hidden, dimensions_.hidden}; };
    return {matrix(gate), matrix(gate + spacing), matrix(gate + (2 * spacing)), count, width_};
  }
  [[nodiscard]] std::size_t matrix_size() const { return std::size_t{1} * width_ * dimensions_.hidden; }

  // [rows][hidden]
  Floats apply(const Choices& choices);

 private:
  const Floats& output(int kind, int expert);

  Dimensions dimensions_;
  int width_;
  Inputs inputs_;
  Tensor gate_;
  Tensor up_;
  Tensor down_;
  std::map<std::pair<int, int>, Floats> outputs_;
};

// Choices on the device.
class RoutedBuffers {
 public:
  RoutedBuffers(Rig& rig, int max_rows);

  void write(const Inputs& inputs, const Choices& choices, int rank = 0) const;
  void write(const TestExperts& experts, const Choices& choices, int rank = 0) const {
    write(experts.inputs(), choices, rank);
  }
  [[nodiscard]] Routed on(int rank, int rows) const {
    return {inputs_.on(rank), experts_.on(rank), weights_.on(rank), rows};
  }

 private:
  Buffer<Bf16> inputs_;
  Buffer<std::int32_t> experts_;
  Buffer<float> weights_;
};

// A hidden state for a branch to be added to.
class TestHidden {
 public:
  static constexpr float kScale = 0.75F;

  TestHidden(Rig& rig, int max_rows);

  // Gives every rank the same random residual.
  void reset(std::uint64_t seed);
  [[nodiscard]] AddNorm step(const Branch& branch, int rank, int rows) const;

  // Expects kScale * `added` to have been added `times` times, and the result normed.
  void expect_added(const Floats& added, int times, int rank, Tolerance tolerance) const;
  // Expects normed = norm(residual) in the first rows, and the others untouched.
  void expect_normed(int rank, int rows) const;
  void expect_same_on_all_ranks() const;

  [[nodiscard]] Floats residual(int rank) const { return residual_.read(rank); }

 private:
  Rig* rig_;
  int width_;
  TestNorm norm_;
  Buffer<float> residual_;
  Buffer<Bf16> normed_;
  Floats start_;
};

// A branch with random terms, different on each rank. With several terms a row, some are absent and hold NaN. With
// eight or more it also has extras.
class TestBranch {
 public:
  TestBranch(Rig& rig, int rows, int terms_per_row);

  // Returns the sum over terms and ranks, [rows][hidden].
  [[nodiscard]] Floats reset(std::uint64_t seed) const;
  [[nodiscard]] Branch on(int rank = 0) const;

 private:
  Rig* rig_;
  int terms_per_row_;
  int extras_per_row_;
  Buffer<Bf16> terms_;
  Buffer<Bf16> extras_;
  Buffer<std::int32_t> present_;
};

}  // namespace moebius
