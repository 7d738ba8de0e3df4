#include "backend/cuda/device_placement.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <format>
#include <numeric>
#include <optional>

#include "backend/cuda/api.h"
#include "base/error.h"
#include "network/agreement.h"

namespace moebius::cuda {
namespace {

void require_usable(int card) {
  if (const cudaDeviceProp properties = properties_of(card); properties.major < 8) {
    throw Error(std::format("GPU {} ({}) has no BF16 tensor cores; use an Ampere or later card, or --device cpu", card,
                            properties.name));
  }
}

std::optional<std::string> find_missing_link(int cards) {
  for (int card = 0; card < cards; ++card) {
    for (int peer = 0; peer < cards; ++peer) {
      if (!can_reach(card, peer)) {
        return std::format("GPU {} cannot reach the memory of GPU {}", card, peer);
      }
    }
  }
  return std::nullopt;
}

DevicePlacement place_threads(const BackendOptions& options, int visible_cards) {
  const auto most = static_cast<unsigned>(std::min(visible_cards, kMaxLocalRanks));
  const int ranks = options.ranks == 0 ? static_cast<int>(std::bit_floor(most)) : options.ranks;
  require_local_ranks(ranks);
  check(std::has_single_bit(static_cast<unsigned>(ranks)), "ranks is a power of two");
  const int cards = std::min(visible_cards, ranks);
  DevicePlacement placement{.ranks = ranks,
                            .local_ranks = {0, ranks},
                            .cards = std::vector<int>(cards),
                            .collective = options.transport == Transport::kCollective && ranks > 1};
  std::iota(placement.cards.begin(), placement.cards.end(), 0);
  std::ranges::for_each(placement.cards, require_usable);

  if (const auto missing = find_missing_link(cards); missing && !placement.collective) {
    if (options.transport == Transport::kDirect) {
      throw Error(*missing + "; use --transport collective, or set CUDA_VISIBLE_DEVICES to cards that can");
    }
    placement.collective = true;
    placement.why_collective = *missing;
  }
  if (placement.collective && cards < ranks) {
    throw Error(std::format("{}NCCL needs a GPU for each rank, and {} ranks would share {}; lower --ranks{}",
                            placement.why_collective.empty() ? "" : placement.why_collective + ", but ", ranks, cards,
                            placement.why_collective.empty() ? ", or use --transport direct" : ""));
  }
  return placement;
}

// A launcher may show each process all of its machine's cards, or only its own.
DevicePlacement place_process(Network& network, int visible_cards) {
  const std::vector<int> neighbours = network.neighbours();
  const int card =
      static_cast<int>(std::ranges::find(neighbours, network.index()) - neighbours.begin()) % visible_cards;
  using Uuid = std::array<char, sizeof(cudaUUID_t)>;
  const std::vector<Uuid> uuids = gather_values(network, std::bit_cast<Uuid>(properties_of(card).uuid));
  const auto sharing = static_cast<int>(std::ranges::count(uuids, uuids[network.index()]));
  all_or_none(&network, [&] {
    require_usable(card);
    // With that variable NCCL takes them for different machines, which is slow, but tests it on one card.
    if (sharing > 1 && std::getenv("NCCL_HOSTID") == nullptr) {
      throw Error(
          std::format("{} processes would share GPU {}, and NCCL needs one for each; start no more processes "
                      "on a machine than it has GPUs",
                      sharing, card));
    }
  });
  return {.ranks = network.size(),
          .local_ranks = {network.index(), 1},
          .cards = {card},
          .processes_on_card = sharing,
          .collective = true};
}

}  // namespace

DevicePlacement place_ranks(const BackendOptions& options, int visible_cards) {
  return options.network == nullptr ? place_threads(options, visible_cards)
                                    : place_process(*options.network, visible_cards);
}

bool can_reach(int card, int peer) {
  int reachable = 1;
  if (peer != card) {
    must(cudaDeviceCanAccessPeer(&reachable, card, peer));
  }
  return reachable != 0;
}

}  // namespace moebius::cuda
