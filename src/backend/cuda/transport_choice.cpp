#include "backend/cuda/transport_choice.h"

#include <algorithm>
#include <format>

#include "base/error.h"

namespace moebius::cuda {
namespace {

// Among more, PCIe's traffic crosses bridges and sockets, where stores crawl and flags may overtake them.
constexpr int kMostCardsOverPcie = 2;

}  // namespace

TransportChoice choose_transport(Transport asked, int cards, std::span<const PeerLink> links) {
  const auto faulty = std::ranges::find_if(links, [](const PeerLink& link) { return !link.fault.empty(); });
  const auto missing = std::ranges::find(links, false, &PeerLink::reachable);
  const auto weak = std::ranges::find(links, false, &PeerLink::atomic);

  TransportChoice choice{.collective = true, .shuns_peers = faulty != links.end()};
  if (faulty != links.end()) {
    choice.why = std::format("peer access from GPU {} to GPU {} is broken ({}), as it can be under an IOMMU or ACS",
                             faulty->card, faulty->peer, faulty->fault);
  } else if (asked == Transport::kCollective) {
    return choice;
  } else if (missing != links.end()) {
    choice.why = std::format("GPU {} cannot reach the memory of GPU {}", missing->card, missing->peer);
  } else if (asked == Transport::kAuto && cards > kMostCardsOverPcie && weak != links.end()) {
    choice.why = std::format("the link from GPU {} to GPU {} has no native atomics", weak->card, weak->peer);
    choice.could_be_direct = true;
  } else {
    return {};
  }
  if (asked == Transport::kDirect) {
    throw Error(choice.why + "; leave out --transport direct, or set CUDA_VISIBLE_DEVICES to other cards");
  }
  return choice;
}

std::string explain_missing_nccl(const TransportChoice& choice, const std::string& error) {
  if (choice.why.empty()) {
    return error;
  }
  return std::format("{}, so NCCL is needed: {}{}", choice.why, error,
                     choice.could_be_direct ? ", or pass --transport direct" : "");
}

}  // namespace moebius::cuda
