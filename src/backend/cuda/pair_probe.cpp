#include "backend/cuda/pair_probe.h"

#include <algorithm>
#include <format>
#include <iterator>
#include <limits>
#include <new>
#include <utility>

#include "backend/cuda/device_placement.h"
#include "backend/cuda/kernels/memory.h"
#include "base/error.h"

namespace moebius::cuda {
namespace {

constexpr std::size_t kSignalBytes = 4096;
static_assert(kPatternBlocks * sizeof(Signals) <= kSignalBytes);

constexpr std::size_t kPatternBytes = std::size_t{1} << 20U;
constexpr int kPatternRounds = 4;
constexpr int kLatencyRounds = 500;
constexpr int kTimings = 3;

std::vector<int> cards_of(std::span<const std::unique_ptr<Partition>> partitions) {
  std::vector<int> cards;
  for (const auto& partition : partitions) {
    if (std::ranges::find(cards, partition->card()) == cards.end()) {
      cards.push_back(partition->card());
    }
  }
  return cards;
}

bool reach_each_other(int one, int another) { return can_reach(one, another) && can_reach(another, one); }

bool has_native_atomics(int card, int peer) {
  int supported = 0;
  must(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, card, peer));
  return supported != 0;
}

}  // namespace

PairProbe::PairProbe(std::span<const std::unique_ptr<Partition>> partitions, std::size_t bytes,
                     std::chrono::milliseconds deadline)
    : partitions_(partitions),
      bytes_(bytes),
      deadline_(deadline),
      arenas_(static_cast<int>(partitions.size()), std::array{kSignalBytes + bytes}, cards_of(partitions)) {
  for (const auto& partition : partitions_) {
    partition->make_current();
    arenas_.map_next(partition->card());
    load_kernels(partition->card());
    queues_.emplace_back(partition->stream(), Hardware{.multiprocessors = partition->multiprocessors()});
    std::generate_n(std::back_inserter(marks_.emplace_back()), kTimings + 1, create_event);
  }
  void* memory = nullptr;
  must(cudaHostAlloc(&memory, sizeof(Verdict), cudaHostAllocPortable | cudaHostAllocMapped));
  verdict_memory_.reset(memory);
  verdict_ = new (memory) Verdict{};
}

std::byte* PairProbe::buffer_of(int rank) const { return &arenas_.part_of(rank, 0)[kSignalBytes]; }

// Makes the two a world of their own, with fresh barriers.
std::array<Peers, 2> PairProbe::introduce(Pair pair) {
  *verdict_ = {};
  std::array<Peers, 2> ends;
  for (int end = 0; end < 2; ++end) {
    std::byte* signals = arenas_.part_of(pair[end], 0).data();
    partitions_[pair[end]]->make_current();
    must(cudaMemsetAsync(signals, 0, kSignalBytes, queues_[pair[end]].stream()));
    ends[end] = {.rank = end,
                 .ranks = 2,
                 .stride_bytes = buffer_of(pair[1]) - buffer_of(pair[0]),
                 .signals = reinterpret_cast<Signals*>(signals),
                 .alarm = &verdict_->alarm,
                 .deadline_ns = std::chrono::nanoseconds(deadline_).count()};
  }
  drain(pair);
  return ends;
}

void PairProbe::drain(Pair pair) {
  for (const int rank : pair) {
    partitions_[rank]->make_current();
    if (const cudaError_t status = cudaStreamSynchronize(queues_[rank].stream()); status != cudaSuccess) {
      throw Error(std::format("GPU {} failed in a test of peer access between GPUs {} and {}: {}",
                              partitions_[rank]->card(), partitions_[pair[0]]->card(), partitions_[pair[1]]->card(),
                              cudaGetErrorString(status)));
    }
  }
}

std::string PairProbe::find_fault(int first, int second, std::array<std::uint32_t, 2> seeds) {
  const Pair pair{first, second};
  const std::array<Peers, 2> ends = introduce(pair);
  for (int end = 0; end < 2; ++end) {
    partitions_[pair[end]]->make_current();
    swap_patterns(
        queues_[pair[end]], ends[end],
        {buffer_of(pair[end]), std::min(bytes_, kPatternBytes), kPatternRounds, seeds[end], &verdict_->wrong});
  }
  drain(pair);
  if (verdict_->alarm.aborted != 0) {
    return std::format("a flag had not arrived after {} ms", deadline_.count());
  }
  return verdict_->wrong == 0 ? "" : "a pattern arrived with wrong words";
}

double PairProbe::best_seconds(int rank, const std::function<void(Queue&)>& work) {
  partitions_[rank]->make_current();
  Queue& queue = queues_[rank];
  const auto& marks = marks_[rank];
  for (const auto& mark : marks) {  // the first run is not timed, and lets the host get ahead
    work(queue);
    must(cudaEventRecord(mark.get(), queue.stream()));
  }
  drain({rank, rank});
  double best = std::numeric_limits<double>::max();
  for (int i = 0; i < kTimings; ++i) {
    best = std::min(best, seconds_between(marks[i].get(), marks[i + 1].get()));
  }
  return best;
}

// The second end runs the rounds of all the first's runs in one kernel.
double PairProbe::latency_seconds(Pair pair) {
  constexpr std::size_t kMessageBytes = 16;
  const std::array<Peers, 2> ends = introduce(pair);
  partitions_[pair[1]]->make_current();
  swap_patterns(queues_[pair[1]], ends[1], {buffer_of(pair[1]), kMessageBytes, (kTimings + 1) * kLatencyRounds});
  const double seconds = best_seconds(pair[0], [&](Queue& queue) {
    swap_patterns(queue, ends[0], {buffer_of(pair[0]), kMessageBytes, kLatencyRounds});
  });
  drain(pair);
  return seconds / kLatencyRounds;
}

LinkSurvey PairProbe::survey(int first_rank) {
  const auto ranks = static_cast<int>(partitions_.size());
  const auto card = [this](int rank) { return partitions_[rank]->card(); };
  const auto write_rate = [this](int from, int to, std::size_t bytes) {
    return static_cast<double>(bytes) /
           best_seconds(from, [&](Queue& queue) { write_through(queue, buffer_of(to), bytes); });
  };
  LinkSurvey survey;
  for (int from = 0; from < ranks; ++from) {
    bool shares_card = false;
    for (int to = 0; to < ranks; ++to) {
      if (to == from) {
        continue;
      }
      PairSpeed pair{.from = first_rank + from,
                     .to = first_rank + to,
                     .share_memory = card(from) == card(to),
                     .reachable = reach_each_other(card(from), card(to))};
      shares_card = shares_card || pair.share_memory;
      pair.fault = pair.reachable ? find_fault(from, to) : "";
      if (pair.reachable && pair.fault.empty()) {
        pair.write_bytes_per_second = write_rate(from, to, pair.share_memory ? bytes_ : bytes_ / 4);
        pair.latency_seconds = latency_seconds({from, to});
        pair.fault = verdict_->alarm.aborted == 0 ? "" : "a flag was lost while small messages were timed";
      }
      survey.pairs.push_back(std::move(pair));
    }
    const double writing = write_rate(from, from, bytes_);
    const double reading = best_seconds(from, [&](Queue& queue) { read_through(queue, buffer_of(from), bytes_); });
    survey.ranks.push_back({.rank = first_rank + from,
                            .place = std::format("{}GPU {}", shares_card ? "a share of " : "", card(from)),
                            .read_bytes_per_second = static_cast<double>(bytes_) / reading,
                            .write_bytes_per_second = writing});
  }
  return survey;
}

std::vector<PeerLink> probe_links(std::span<const int> cards) {
  const auto count = static_cast<int>(cards.size());
  if (count < 2) {
    return {};
  }
  const auto partitions = partition_cards(cards, count);
  PairProbe probe(partitions, kPatternBytes);
  std::vector<PeerLink> links;
  bool broken = false;  // one fault decides, and each further one could take the whole deadline
  for (int first = 0; first < count; ++first) {
    for (int second = first + 1; second < count; ++second) {
      const bool reachable = reach_each_other(cards[first], cards[second]);
      const std::string fault = reachable && !broken ? probe.find_fault(first, second) : "";
      broken = broken || !fault.empty();
      for (const auto& [card, peer] :
           {std::pair(cards[first], cards[second]), std::pair(cards[second], cards[first])}) {
        links.push_back({card, peer, reachable, reachable && has_native_atomics(card, peer), fault});
      }
    }
  }
  return links;
}

}  // namespace moebius::cuda
