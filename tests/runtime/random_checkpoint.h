// A model's matrices with random codes and scales, as a dialect stores them, and the values that those stand for.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "model/tensor_source.h"
#include "model/tensors.h"
#include "model/weight_names.h"

namespace moebius {

struct RandomArray {
  std::string dtype;
  Shape shape;
  std::vector<std::byte> bytes;
};

struct RandomCheckpoint {
  // Has the model's quantized matrices, and with `fused` the experts under transformers' own names.
  RandomCheckpoint(const ModelSpec& model, bool fused, std::mt19937& random);

  // Adds the model's other tensors, in FP32 with every bit in use.
  void add_unquantized(const ModelSpec& model, std::mt19937& random);

  [[nodiscard]] float value(const Tensor& tensor, int row, int column) const {
    return values.at({tensor.role, tensor.layer, tensor.expert})[(row * tensor.columns) + column];
  }

  std::map<std::string, RandomArray> arrays;
  std::map<std::tuple<Role, int, int>, std::vector<float>> values;
};

// One after another, as in a file.
std::unique_ptr<TensorSource> source_of(const std::map<std::string, RandomArray>& arrays);

}  // namespace moebius
