#include "backend/cuda/arenas.h"

#include <format>

#include "backend/cuda/api.h"
#include "backend/cuda/device_placement.h"
#include "backend/cuda_memory/cards.h"
#include "base/error.h"
#include "base/numbers.h"

namespace moebius::cuda {

// A granule is left unmapped after each arena, so that running off its end faults.
Arenas::Arenas(int ranks, std::span<const std::size_t> part_ends, std::span<const int> cards)
    : ranks_(ranks),
      cards_(cards.begin(), cards.end()),
      part_ends_(part_ends.begin(), part_ends.end()),
      stride_bytes_(round_up(part_ends.back(), kGranuleBytes) + kGranuleBytes) {
  must(MOEBIUS_DRIVER(cuMemAddressReserve)(&base_, stride_bytes_ * ranks_, kGranuleBytes, 0, 0));
}

Arenas::~Arenas() {
  for (const Piece& piece : pieces_) {
    if (piece.mapped) {
      MOEBIUS_DRIVER(cuMemUnmap)(piece.address, piece.bytes);
    }
  }
  MOEBIUS_DRIVER(cuMemAddressFree)(base_, stride_bytes_ * ranks_);
}

std::span<std::byte> Arenas::map_next(int card) {
  const int rank = next_rank_++;
  std::size_t done = 0;
  const auto map_until = [&](std::size_t end, int part) {
    if (end > done) {
      map(pieces_.emplace_back(base_ + (rank * stride_bytes_) + done, end - done, card, part));
      done = end;
    }
  };
  for (int part = 0; part < std::ssize(part_ends_); ++part) {
    map_until(part_ends_[part] / kGranuleBytes * kGranuleBytes, part);
    map_until(round_up(part_ends_[part], kGranuleBytes), kSharedPart);
  }
  return {part_of(rank, 0).data(), part_ends_.back()};
}

void Arenas::unmap_part(int part) {
  for (Piece& piece : pieces_) {
    if (piece.part == part && piece.mapped) {
      must(MOEBIUS_DRIVER(cuMemUnmap)(piece.address, piece.bytes));
      piece.mapped = false;
    }
  }
}

void Arenas::map_part(int part) {
  try {
    for (Piece& piece : pieces_) {
      if (piece.part == part && !piece.mapped) {
        map(piece);
      }
    }
  } catch (const Error&) {
    unmap_part(part);
    throw;
  }
}

std::span<std::byte> Arenas::part_of(int rank, int part) const {
  const std::size_t start = part == 0 ? 0 : part_ends_[part - 1];
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<std::byte*>(base_ + (rank * stride_bytes_) + start), part_ends_[part] - start};
}

void Arenas::map(Piece& piece) const {
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = piece.card}};
  CUmemGenericAllocationHandle memory = 0;
  const CUresult created = MOEBIUS_DRIVER(cuMemCreate)(&memory, piece.bytes, &properties, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) {
    throw Error(std::format("GPU {} has no room for {} MiB; stop what else uses it, or lower --gpu-memory-utilization",
                            piece.card, piece.bytes >> 20U));
  }
  must(created);
  const CUresult mapped = MOEBIUS_DRIVER(cuMemMap)(piece.address, piece.bytes, 0, memory, 0);
  must(MOEBIUS_DRIVER(cuMemRelease)(memory));  // the mapping keeps it alive
  must(mapped);
  piece.mapped = true;

  std::vector<CUmemAccessDesc> access{{.location = properties.location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
  for (const int card : cards_) {
    if (card != piece.card && can_reach(card, piece.card)) {
      access.push_back(
          {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = card}, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    }
  }
  must(MOEBIUS_DRIVER(cuMemSetAccess)(piece.address, piece.bytes, access.data(), access.size()));
}

}  // namespace moebius::cuda
