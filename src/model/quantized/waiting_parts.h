// A quantized matrix is several tensors, and an update may bring them in different parts. The early ones wait here.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "model/directory.h"

namespace moebius {

class WaitingParts {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{2} << 30U;

  // Keeps a copy. `complaint` names what it waits for. Throws an Error if that takes too much memory.
  void hold(const FoundEntry& found, const std::string& complaint);
  void release(std::string_view name);

  // Each has one tensor.
  [[nodiscard]] std::vector<std::shared_ptr<const TensorSource>> sources() const;

  // After the last part. Throws an Error if any is still waiting.
  void finish() const;

 private:
  struct Held {
    std::shared_ptr<const TensorSource> copy;
    std::string complaint;
  };

  std::map<std::string, Held, std::less<>> held_;
  std::size_t bytes_ = 0;
};

}  // namespace moebius
