#include "backend/cuda/partition.h"

#include <format>

#include "backend/cuda/api.h"
#include "base/error.h"
#include "base/numbers.h"

namespace moebius::cuda {
namespace {

// The largest equal shares that the card's hardware allows.
std::vector<CUdevResource> split_card(int card, unsigned parts) {
  CUdevResource whole{};
  must(MOEBIUS_DRIVER(cuDeviceGetDevResource)(card, &whole, CU_DEV_RESOURCE_TYPE_SM));
  std::vector<CUdevResource> shares(parts);
  for (unsigned size = whole.sm.smCount / parts; size > 0; --size) {
    unsigned made = parts;
    // No kernel clusters more than two blocks, so a share need not keep to the card's processing clusters.
    must(MOEBIUS_DRIVER(cuDevSmResourceSplitByCount)(shares.data(), &made, &whole, nullptr,
                                                     CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, size));
    if (made == parts) {
      return shares;
    }
  }
  throw Error(std::format("GPU {} cannot be divided among {} ranks; lower --ranks", card, parts));
}

}  // namespace

Partition::Partition(int card, CUdevResource* share) : card_(card) {
  must(cudaSetDevice(card));
  if (share == nullptr) {
    must(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, card));
    must(MOEBIUS_DRIVER(cuCtxGetCurrent)(&context_));
    must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    return;
  }
  multiprocessors_ = static_cast<int>(share->sm.smCount);
  CUdevResourceDesc description = nullptr;
  must(MOEBIUS_DRIVER(cuDevResourceGenerateDesc)(&description, share, 1));
  must(MOEBIUS_DRIVER(cuGreenCtxCreate)(&green_, description, card, CU_GREEN_CTX_DEFAULT_STREAM));
  must(MOEBIUS_DRIVER(cuCtxFromGreenCtx)(&context_, green_));
  must(MOEBIUS_DRIVER(cuGreenCtxStreamCreate)(&stream_, green_, CU_STREAM_NON_BLOCKING, 0));
}

Partition::~Partition() {
  cudaSetDevice(card_);
  cudaStreamDestroy(stream_);
  if (green_ != nullptr) {
    MOEBIUS_DRIVER(cuGreenCtxDestroy)(green_);
  }
}

void Partition::make_current() const { must(MOEBIUS_DRIVER(cuCtxSetCurrent)(context_)); }

std::vector<std::unique_ptr<Partition>> partition_cards(std::span<const int> cards, int ranks) {
  std::vector<std::unique_ptr<Partition>> partitions(ranks);
  for (int i = 0; i < std::ssize(cards); ++i) {
    const int card = cards[i];
    const int tenants = ceil_div(ranks - i, cards.size());
    if (tenants == 1) {
      partitions[i] = std::make_unique<Partition>(card, nullptr);
      continue;
    }
    must(cudaSetDevice(card));
    std::vector<CUdevResource> shares = split_card(card, tenants);
    for (int tenant = 0; tenant < tenants; ++tenant) {
      partitions[i + (tenant * cards.size())] = std::make_unique<Partition>(card, &shares[tenant]);
    }
  }
  return partitions;
}

}  // namespace moebius::cuda
