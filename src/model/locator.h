// Finds each of a model's tensors in a directory: its values, or its codes and scales.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/directory.h"
#include "model/quantized/waiting_parts.h"

namespace moebius {

class Locator {
 public:
  // With `waiting`, a quantized matrix that lacks a tensor is no error: those that it has are held there.
  Locator(Directory& directory, const ModelSpec& model, WaitingParts* waiting = nullptr)
      : directory_(directory), model_(model), waiting_(waiting) {}

  // Once for each of its names that the directory has. Only a tied embedding may have two. Throws an Error that names
  // a tensor of the wrong type or shape.
  std::vector<StoredTensor> locate(const Tensor& tensor);

  // What is left to verify by reading. Each throws an Error if it fails.
  [[nodiscard]] const std::vector<std::function<void()>>& checks() const { return checks_; }

 private:
  std::optional<StoredTensor> locate_values(const Tensor& tensor, const WeightName& weight);
  std::optional<StoredTensor> locate_quantized(const Tensor& tensor, const WeightName& weight);

  Directory& directory_;
  const ModelSpec& model_;
  WaitingParts* waiting_;
  std::vector<std::function<void()>> checks_;
};

}  // namespace moebius
