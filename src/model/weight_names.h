// What checkpoints call a tensor, and which part of theirs it is.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"
#include "model/tensors.h"

namespace moebius {

inline constexpr std::string_view kHeadName = "lm_head.weight";

using Shape = std::vector<std::uint64_t>;

// Of every `period` rows, `run` from the `first` on.
struct RowSlice {
  int first = 0;
  int run = 1;
  int period = 1;

  [[nodiscard]] bool is_whole() const { return run == period; }
};

// One way that a checkpoint may hold a tensor, unquantized: as some rows of one matrix of those in the entry `name`.
// Rows are a projection's outputs, also where it is stored transposed.
struct WeightName {
  std::string name;
  Shape shape;
  int stacked = 0;  // matrices, or 0 if the shape does not count them
  int index = 0;
  int rows = 0;  // of each matrix
  RowSlice slice;
  bool transposed = false;

  // Without ".weight".
  [[nodiscard]] std::string_view module() const;
};

// Every way, the published checkpoints' first.
std::vector<WeightName> weight_names(const ModelSpec& model, const Tensor& tensor);

// A language model beside a vision tower has longer names. This is the name that it would have alone.
std::string plain_name(std::string_view name);
// The other way: all that a module of this model may be called.
std::vector<std::string> wrapped_names(const ModelSpec& model, std::string_view name);

}  // namespace moebius
