// Setting NCCL up. Its calls can block for ever, so they run on threads that own what they use and can be left behind.
#include <algorithm>
#include <format>
#include <thread>
#include <utility>

#include "backend/cuda/api.h"
#include "backend/cuda/communicator.h"
#include "base/deadline.h"
#include "base/error.h"
#include "network/agreement.h"

namespace moebius::cuda {
namespace {

constexpr int kGreetingWords = 1024;
constexpr std::size_t kGreetingBytes = kGreetingWords * sizeof(std::int32_t);

void set_up_within(std::chrono::milliseconds deadline, const Network* network, Range local_ranks,
                   std::function<void(const std::stop_token&)> work) {
  const auto poll = [network] {
    if (network != nullptr) {
      network->throw_if_failed();
    }
  };
  if (!ends_within(deadline, std::move(work), poll)) {
    throw Error(std::format(
        "NCCL has not connected {} to the others after {:g} s; check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the size of "
        "/dev/shm, and see why with NCCL_DEBUG=INFO",
        local_ranks.count == 1 ? std::format("rank {}", local_ranks.first)
                               : std::format("ranks {} to {}", local_ranks.first, local_ranks.end() - 1),
        std::chrono::duration<double>(deadline).count()));
  }
}

std::int32_t greeting_word(int sender, int word) { return ((sender + 1) * kGreetingWords) + word; }

// One rank's part in swapping a pattern with every rank.
class Greeting {
 public:
  Greeting(int card, int rank, int ranks) : card_(card), rank_(rank), ranks_(ranks) {
    must(cudaSetDevice(card));
    cudaStream_t stream = nullptr;
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
    std::vector<std::int32_t> words(std::size_t{kGreetingWords} * (ranks + 1));
    for (int word = 0; word < kGreetingWords; ++word) {
      words[word] = greeting_word(rank, word);
    }
    void* buffer = nullptr;
    must(cudaMalloc(&buffer, (ranks + 1) * kGreetingBytes));
    buffer_.reset(buffer);
    must(cudaMemcpyAsync(buffer, words.data(), (ranks + 1) * kGreetingBytes, cudaMemcpyHostToDevice, stream));
    must(cudaStreamSynchronize(stream));
  }

  void queue(Communicator& communicator) {
    Swap swap;
    for (int peer = 0; peer < ranks_; ++peer) {
      swap.send(peer, buffer_.get(), kGreetingBytes);
      swap.receive(peer, inbox(peer), kGreetingBytes);
    }
    must(cudaSetDevice(card_));
    communicator.queue(swap, stream_.get());
  }

  void await(const std::stop_token& stop) {
    must(cudaSetDevice(card_));
    while (cudaStreamQuery(stream_.get()) == cudaErrorNotReady) {
      if (stop.stop_requested()) {
        throw Error("the greeting was given up");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    must(cudaStreamSynchronize(stream_.get()));
  }

  void verify() {
    std::vector<std::int32_t> words(std::size_t{kGreetingWords} * ranks_);
    must(cudaSetDevice(card_));
    must(cudaMemcpy(words.data(), inbox(0), ranks_ * kGreetingBytes, cudaMemcpyDeviceToHost));
    for (int i = 0; i < std::ssize(words); ++i) {
      if (const int sender = i / kGreetingWords; words[i] != greeting_word(sender, i % kGreetingWords)) {
        throw Error(
            std::format("a pattern that NCCL carried from rank {} to rank {} arrived with wrong words; set "
                        "NCCL_P2P_DISABLE=1, or turn off the IOMMU and ACS",
                        sender, rank_));
      }
    }
  }

 private:
  [[nodiscard]] std::byte* inbox(int peer) const {
    return static_cast<std::byte*>(buffer_.get()) + ((peer + 1) * kGreetingBytes);
  }

  int card_;
  int rank_;
  int ranks_;
  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  Owned<void*> buffer_{nullptr, cudaFree};  // what it sends, and then an inbox for each rank
};

// NCCL connects two ranks when they first swap. That allocates and waits for the peer, which a capture cannot.
void greet_all(const std::vector<int>& cards, const Communicators& communicators, int first_rank, int ranks,
               const std::stop_token& stop) {
  std::vector<Greeting> greetings;
  greetings.reserve(cards.size());
  for (int rank = first_rank; const int card : cards) {
    greetings.emplace_back(card, rank++, ranks);
  }
  try {
    in_nccl_group([&] {
      for (std::size_t i = 0; i < greetings.size(); ++i) {
        greetings[i].queue(*communicators[i]);
      }
    });
    std::ranges::for_each(greetings, [&](Greeting& greeting) { greeting.await(stop); });
    std::ranges::for_each(greetings, &Greeting::verify);
  } catch (...) {
    std::ranges::for_each(communicators, &Communicator::abort);  // freeing the buffers waits for the kernels
    throw;
  }
}

}  // namespace

Communicators join_ranks(const std::function<void(int)>& select, Range local_ranks, int ranks, Network* network,
                         std::chrono::milliseconds deadline) {
  NcclId id{};
  std::string version;
  all_or_none(network, [&] {
    version = nccl_version();
    if (local_ranks.first == 0) {
      nccl_must(nccl().get_unique_id(&id));
    }
  });
  if (network != nullptr) {
    agree(*network, {{"their NCCL", version}}, "install the same one everywhere");
    id = gather_values(*network, id).front();
  }

  const auto handles = std::make_shared<std::vector<NcclComm*>>(local_ranks.count);
  set_up_within(deadline, network, local_ranks, [=](const std::stop_token& /*stop*/) {
    in_nccl_group([&] {
      for (int i = 0; i < local_ranks.count; ++i) {
        select(i);
        nccl_must(nccl().init_rank(&(*handles)[i], ranks, id, local_ranks.first + i));
      }
    });
  });
  Communicators communicators;
  for (int rank = local_ranks.first; NcclComm* handle : *handles) {
    communicators.push_back(std::make_shared<Communicator>(handle, rank++, network, deadline));
  }
  return communicators;
}

Communicators connect_ranks(std::span<const std::unique_ptr<Partition>> partitions, Range local_ranks, int ranks,
                            Network* network, std::chrono::milliseconds deadline) {
  std::vector<int> cards(partitions.size());
  std::ranges::transform(partitions, cards.begin(), &Partition::card);
  Communicators communicators =
      join_ranks([cards](int i) { must(cudaSetDevice(cards[i])); }, local_ranks, ranks, network, deadline);
  set_up_within(deadline, network, local_ranks,
                [=](const std::stop_token& stop) { greet_all(cards, communicators, local_ranks.first, ranks, stop); });
  return communicators;
}

}  // namespace moebius::cuda
