// Lays arrays out one after another. The same code gives a buffer's size (with no base) and its pointers (with one).
#pragma once

#include <cstddef>

#include "base/numbers.h"

namespace moebius {

class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* base = nullptr, std::size_t alignment = 256) : base_(base), alignment_(alignment) {}

  // Reserves `bytes` and returns their offset.
  std::size_t reserve(std::size_t bytes) {
    const std::size_t offset = used_bytes_;
    used_bytes_ = round_up(offset + bytes, alignment_);
    return offset;
  }

  template <typename T>
  T* take(std::size_t rows, std::size_t columns = 1) {
    const std::size_t offset = reserve(rows * columns * sizeof(T));
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  [[nodiscard]] std::size_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* base_;
  std::size_t alignment_;
  std::size_t used_bytes_ = 0;
};

}  // namespace moebius
