// The collective transport, for every back end: an exchange packs, swaps over links, and unpacks.
//
// No rank touches another's memory. The size of every buffer follows from the step's shape alone, so a graph can hold
// it. The links only carry bytes, and sums are taken here, so all ranks get the same bits whatever is underneath.
#pragma once

#include <cstddef>
#include <memory>

#include "collective/packer.h"
#include "device/dimensions.h"
#include "device/exchange.h"
#include "network/links.h"

namespace moebius {

// `buffers` is CollectiveBuffers::bytes of the rank's arena.
std::unique_ptr<Exchange> make_collective_exchange(int rank, const Dimensions& dimensions, std::byte* buffers,
                                                   std::unique_ptr<Packer> packer, std::unique_ptr<Links> links);

}  // namespace moebius
