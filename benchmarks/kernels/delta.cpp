#include "delta.h"

#include <cstddef>
#include <cstdint>
#include <format>
#include <iostream>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/cuda/kernels/delta/delta.h"
#include "rank.h"

namespace moebius::cuda {
namespace {

// Each request goes on from a state of its own, and overwrites it.
struct DeltaStep {
  DeltaStep(int requests, int tokens) {
    for (int request = 0; request < requests; ++request) {
      if (tokens > 1) {
        chunks.push_back({request * tokens, tokens});
      }
      for (int token = 0; token < tokens; ++token) {
        positions.push_back(kPageTokens + token);
        read_states.push_back(token == 0 ? request : -1);
        written_states.push_back(token == tokens - 1 ? request : -1);
      }
    }
  }

  [[nodiscard]] Batch on(Rank& rank) const {
    const int rows = static_cast<int>(positions.size());
    return {.rows = rows,
            .decode_rows = chunks.empty() ? rows : 0,
            .chunk_count = static_cast<int>(chunks.size()),
            .positions = rank.put(positions),
            .chunks = rank.put(chunks),
            .read_states = rank.put(read_states),
            .written_states = rank.put(written_states),
            .host_positions = positions.data(),
            .host_chunks = chunks.data()};
  }

  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> read_states;
  std::vector<std::int32_t> written_states;
  std::vector<Chunk> chunks;
};

void time_delta(std::string_view shape, int value_heads, int key_heads) {
  constexpr int kMostRequests = 256;
  const Mixer mixer{.kind = Mixer::Kind::kDelta,
                    .query_heads = value_heads,
                    .kv_heads = key_heads,
                    .head_size = kDeltaHeadSize,
                    .value_size = kDeltaHeadSize};
  Rank rank({.hidden = 64, .mixers = {mixer}, .max_tp_rows = kMaxRows}, 12);
  const int beta_column = 2 * (mixer.key_width() + mixer.output_width());
  DeltaRule rule{.buffers = rank.workspace().delta,
                 .stride = rank.workspace().delta.projected_columns,
                 .beta_column = beta_column,
                 .decay_column = beta_column + value_heads,
                 .key_heads = key_heads,
                 .value_heads = value_heads,
                 .taps = {rank.random(mixer.key_width(), kDeltaTaps), rank.random(mixer.key_width(), kDeltaTaps),
                          rank.random(mixer.output_width(), kDeltaTaps)},
                 .decay_rates = rank.put(std::vector(value_heads, -3.0F)),
                 .decay_biases = rank.put(std::vector(value_heads, 0.0F)),
                 .norm = {rank.random(1, kDeltaHeadSize), 1e-6F}};
  rule.buffers.projected = rank.random(kMaxRows, rule.stride);
  const std::size_t state_bytes = std::size_t{kDeltaBlockBytes} * value_heads;
  std::vector<std::byte*> states(kLayers);
  for (std::byte*& pool : states) {
    pool = rank.take<std::byte>(kMostRequests * state_bytes);
  }

  for (const auto [requests, tokens] : std::initializer_list<std::pair<int, int>>{
           {1, 1}, {32, 1}, {kMostRequests, 1}, {8, 1024}, {1, 1024}, {1, kMaxRows}, {3, 2500}, {kMostRequests, 32}}) {
    const DeltaStep step(requests, tokens);
    rule.batch = step.on(rank);
    const double time = rank.microseconds([&](int layer) {
      rule.states = states[layer];
      apply_delta_rule(rank.queue(), rule);
    });
    std::cout << std::format(R"({{"kernel":"delta","case":"{}, {} x {}","us":{:.1f},"state_bytes":{},"segments":{}}})"
                             "\n",
                             shape, requests, tokens, time, requests * state_bytes,
                             cut_delta_chunks(rule, rank.queue().multiprocessors()).count);
  }
}

}  // namespace

void time_all_delta() {
  time_delta("Qwen3.5-35B", 32, 16);
  time_delta("Qwen3.5-397B", 64, 16);
  time_delta("Qwen3.5-35B TP8", 4, 2);
}

}  // namespace moebius::cuda
