// The entries of a checkpoint's files by their plain names, and which of them the model has taken.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/stored_tensor.h"
#include "model/tensor_source.h"
#include "model/weight_names.h"

namespace moebius {

struct FoundEntry {
  const TensorSource* file = nullptr;
  const TensorSource::Entry* entry = nullptr;
  bool used = false;

  [[nodiscard]] bool has_dtype(std::span<const Dtype> dtypes) const;
  // All of it, as one line. Throws an Error unless it has one of the types and one of the shapes. `purpose` is what
  // implies those, such as "the config".
  [[nodiscard]] StoredArray checked(std::span<const Dtype> dtypes, std::span<const Shape> shapes,
                                    std::string_view purpose) const;
};

class Directory {
 public:
  // `file` must outlive it. Throws an Error if another has one of its names. Those get `prefix` in front.
  void add(const TensorSource& file, std::string_view prefix = {});

  // Null if there is none.
  [[nodiscard]] const FoundEntry* find(std::string_view name) const;
  // The same, and counts it as used.
  const FoundEntry* take(std::string_view name);

  [[nodiscard]] std::vector<std::string_view> unused() const;

 private:
  std::unordered_map<std::string, FoundEntry> entries_;
};

}  // namespace moebius
