#include "backend/cuda/diagnosis.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <format>
#include <map>
#include <thread>
#include <utility>

#include "backend/cuda/api.h"
#include "base/deadline.h"

namespace moebius::cuda {
namespace {

struct StreamState {
  int card = 0;
  cudaStream_t stream = nullptr;
  cudaError_t status = cudaErrorNotReady;
};

void let_streams_settle(std::vector<StreamState>& states, const std::stop_token& stop) {
  constexpr int kPolls = 150;
  constexpr std::chrono::milliseconds kPollNap(10);
  for (int polls = 0; polls < kPolls; ++polls) {
    for (StreamState& state : states) {
      if (state.status == cudaErrorNotReady && !stop.stop_requested()) {
        const cudaError_t selected = cudaSetDevice(state.card);
        state.status = selected == cudaSuccess ? cudaStreamQuery(state.stream) : selected;
      }
    }
    if (std::ranges::find(states, cudaErrorNotReady, &StreamState::status) == states.end()) {
      return;
    }
    std::this_thread::sleep_for(kPollNap);
  }
}

}  // namespace

std::string describe_lateness(Alarm& alarm, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (const int late = std::atomic_ref(alarm.late_peer[rank]).load(); late != 0) {
      return std::format("rank {} gave up waiting for rank {}", alarm.first_rank + rank, alarm.first_rank + late - 1);
    }
  }
  return {};
}

std::vector<std::string> diagnose_streams(std::span<const std::unique_ptr<Partition>> partitions, int first_rank) {
  const auto states = std::make_shared<std::vector<StreamState>>();
  for (const auto& partition : partitions) {
    states->push_back({partition->card(), partition->stream()});
  }
  if (!ends_within(std::chrono::seconds(2),
                   [states](const std::stop_token& stop) { let_streams_settle(*states, stop); })) {
    return {"the NVIDIA driver does not answer"};
  }
  // A fault reaches all the ranks of a card at once.
  std::map<std::pair<int, cudaError_t>, std::string> sufferers;
  for (int rank = first_rank; const StreamState& state : *states) {
    if (state.status != cudaSuccess) {
      std::string& names = sufferers[{state.card, state.status}];
      names += std::format("{}rank {}", names.empty() ? "" : ", ", rank);
    }
    ++rank;
  }
  std::vector<std::string> findings;
  for (const auto& [trouble, names] : sufferers) {
    const auto [card, status] = trouble;
    findings.push_back(status == cudaErrorNotReady
                           ? std::format("GPU {} ({}) is still busy", card, names)
                           : std::format("GPU {} ({}) has failed: {}", card, names, cudaGetErrorString(status)));
  }
  return findings;
}

}  // namespace moebius::cuda
