// Links between ranks that are threads of one process. They check what MPI and NCCL take on trust.
#pragma once

#include <array>
#include <memory>

#include "backend/cpu/arenas.h"
#include "backend/cpu/barrier.h"
#include "network/links.h"

namespace moebius::cpu {

// Each rank's swap under way, for its peers to read.
using OpenSwaps = std::array<Swap, kMaxRanks>;

std::unique_ptr<Links> make_thread_links(int rank, int ranks, OpenSwaps& swaps, const Arenas& arenas,
                                         RankBarrier& rank_barrier);

}  // namespace moebius::cpu
