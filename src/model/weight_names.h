// What checkpoints call a tensor.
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

// One way that a checkpoint may hold a tensor, unquantized: as matrix `index` of those stacked in the entry `name`.
struct WeightName {
  std::string name;
  Shape shape;
  int index = 0;

  // Without ".weight".
  [[nodiscard]] std::string_view module() const;
};

// Every way, the published checkpoints' first.
std::vector<WeightName> weight_names(const ModelSpec& model, const Tensor& tensor);

}  // namespace moebius
