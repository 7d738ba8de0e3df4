#include "backend/cuda_memory/cards.h"

#include <algorithm>

#include "backend/cuda_memory/workspace.h"
#include "collective/buffers.h"

namespace moebius::cuda {
namespace {

// Left outside the arenas for the driver: its context, and each rank's graphs.
constexpr std::size_t kCardReserveBytes = std::size_t{512} << 20U;
constexpr std::size_t kRankReserveBytes = std::size_t{192} << 20U;

constexpr int kHopperMultiprocessors = 132;

class ImaginedCards final : public MemoryLimits {
 public:
  ImaginedCards(int ranks, int tenants, std::size_t allowed_bytes, bool has_links)
      : ranks_(ranks), tenants_(tenants), allowed_bytes_(allowed_bytes), has_links_(has_links) {}

  [[nodiscard]] int ranks() const override { return ranks_; }
  [[nodiscard]] Topology topology() const override { return {ranks_, std::min(ranks_, kMaxLocalRanks)}; }
  [[nodiscard]] bool uses_host_memory() const override { return false; }
  [[nodiscard]] bool has_links() const override { return has_links_; }
  [[nodiscard]] std::size_t max_arena_bytes() const override { return arena_bytes_on_card(allowed_bytes_, tenants_); }
  [[nodiscard]] std::size_t workspace_bytes(const Dimensions& dimensions) const override {
    return allocate_workspace(nullptr, dimensions, kHopperMultiprocessors / tenants_).bytes +
           (has_links_ ? CollectiveBuffers(dimensions, topology(), nullptr).bytes : 0);
  }

 private:
  int ranks_;
  int tenants_;
  std::size_t allowed_bytes_;
  bool has_links_;
};

}  // namespace

std::size_t arena_bytes_on_card(std::size_t allowed_bytes, int tenants) {
  const std::size_t reserve = std::min(allowed_bytes, kCardReserveBytes + (tenants * kRankReserveBytes));
  return (allowed_bytes - reserve) / tenants / kGranuleBytes * kGranuleBytes;
}

std::unique_ptr<MemoryLimits> imagine_cards(int cards, std::size_t card_bytes, const BackendOptions& options) {
  const auto allowed_bytes = static_cast<std::size_t>(static_cast<double>(card_bytes) * options.memory_utilization);
  const bool has_links = options.ranks > (options.transport == Transport::kCollective ? 1 : kMaxLocalRanks);
  return std::make_unique<ImaginedCards>(options.ranks, ceil_div(options.ranks, cards), allowed_bytes, has_links);
}

}  // namespace moebius::cuda
