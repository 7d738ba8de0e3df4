// This process's ranks' arenas, mapped a fixed distance apart in one range of addresses.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>
#include <vector>

namespace moebius::cuda {

class Arenas {
 public:
  // See Backend::start for the parts. An arena's own card can read and write it, and so can each of `cards`
  // that has a link to it. Ranks count from this process's first.
  Arenas(int ranks, std::span<const std::size_t> part_ends, std::span<const int> cards);
  ~Arenas();
  Arenas(const Arenas&) = delete;
  Arenas& operator=(const Arenas&) = delete;

  // Backs the next rank's addresses with memory of `card`.
  std::span<std::byte> map_next(int card);

  // Of every arena. What shares a granule with another part stays mapped, and what comes back may hold anything.
  void unmap_part(int part);
  void map_part(int part);
  [[nodiscard]] std::span<std::byte> part_of(int rank, int part) const;

  // From any address in one rank's arena to the same place in the next rank's.
  [[nodiscard]] std::size_t stride_bytes() const { return stride_bytes_; }

 private:
  static constexpr int kSharedPart = -1;

  // One allocation, since the driver unmaps only whole ones.
  struct Piece {
    CUdeviceptr address = 0;
    std::size_t bytes = 0;
    int card = 0;
    int part = kSharedPart;
    bool mapped = false;
  };

  void map(Piece& piece) const;

  int ranks_;
  std::vector<int> cards_;
  std::vector<std::size_t> part_ends_;
  std::size_t stride_bytes_;
  CUdeviceptr base_ = 0;
  int next_rank_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace moebius::cuda
