// This process's ranks' arenas, in one mapping that the kernel backs with memory only where it is touched.
#pragma once

#include <cstddef>
#include <span>

#include "base/numbers.h"

namespace moebius::cpu {

class Arenas {
 public:
  Arenas(Range ranks, std::size_t arena_bytes);
  ~Arenas();
  Arenas(const Arenas&) = delete;
  Arenas& operator=(const Arenas&) = delete;

  [[nodiscard]] std::span<std::byte> of(int rank) const {
    return mapping_.subspan((rank - first_rank_) * stride_bytes_, arena_bytes_);
  }

  [[nodiscard]] std::ptrdiff_t stride_bytes() const { return static_cast<std::ptrdiff_t>(stride_bytes_); }

  // Zeroes a range of every arena, by giving its pages back to the system.
  void clear(std::size_t start, std::size_t end) const;

  // Whether `bytes` at `pointer` lie in the rank's arena. No bytes lie anywhere.
  [[nodiscard]] bool holds(int rank, const void* pointer, std::size_t bytes) const;

  // The same place in another rank's arena.
  template <typename T>
  T* translate(T* pointer, int from_rank, int to_rank) const {
    const auto offset = reinterpret_cast<const std::byte*>(pointer) - of(from_rank).data();
    return reinterpret_cast<T*>(of(to_rank).data() + offset);
  }

 private:
  int first_rank_;
  std::size_t arena_bytes_;
  std::size_t stride_bytes_;
  std::span<std::byte> mapping_;
};

}  // namespace moebius::cpu
