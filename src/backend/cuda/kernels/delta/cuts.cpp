// Where to cut the delta rule's chunks. A segment costs about twice the work, so cuts pay only on an idle card.
#include <algorithm>
#include <span>

#include "backend/cuda/kernels/delta/delta.h"

namespace moebius::cuda {
namespace {

// What one head's tile takes, in nanoseconds. Estimated for Hopper from instruction counts, not fitted.
struct TileCost {
  double alone;    // in a block that has its multiprocessor to itself
  double crowded;  // of a full multiprocessor's time

  [[nodiscard]] double of(int longest, double all_tiles, int multiprocessors) const {
    return std::max(alone * longest, crowded * all_tiles / multiprocessors);
  }
};

constexpr TileCost kScanCost{700.0, 520.0};
constexpr TileCost kSummaryCost{400.0, 300.0};
constexpr double kChainNsPerSegment = 700.0;
constexpr double kCuttingNs = 6000.0;  // for two more kernels to start and end

}  // namespace

DeltaCuts cut_delta_chunks(const DeltaRule& rule, int multiprocessors) {
  if (rule.batch.host_chunks == nullptr) {
    return {.most_tiles = delta_tiles(kPageTokens - 1, rule.batch.rows)};
  }
  const std::span chunks(rule.batch.host_chunks, rule.batch.chunk_count);
  const auto tiles_of = [&](const Chunk& chunk) {
    return delta_tiles(rule.batch.host_positions[chunk.first_row], chunk.rows);
  };
  const int heads = rule.value_heads;
  int longest = 0;
  double all_tiles = 0.0;
  for (const Chunk& chunk : chunks) {
    longest = std::max(longest, tiles_of(chunk));
    all_tiles += heads * tiles_of(chunk);
  }

  DeltaCuts best{.most_tiles = longest};
  double best_ns = kScanCost.of(longest, all_tiles, multiprocessors);
  const int room = std::min(kMaxDeltaSegments, rule.buffers.summary_count / heads);
  for (int parts = 2; longest / parts >= kShortestDeltaSegment; ++parts) {
    DeltaCuts cuts{.most_tiles = ceil_div(longest, parts)};
    double summarised_tiles = 0.0;
    for (int chunk = 0; chunk < rule.batch.chunk_count; ++chunk) {
      const int tiles = tiles_of(chunks[chunk]);
      if (tiles <= cuts.most_tiles) {
        continue;
      }
      const int count = ceil_div(tiles, cuts.most_tiles);
      if (cuts.count + count > room) {
        return best;
      }
      for (int i = 0; i < count; ++i) {
        const int first = tiles * i / count;
        cuts.segments.at(cuts.count++) = {chunk, first, (tiles * (i + 1) / count) - first, i == count - 1};
      }
      summarised_tiles += 2.0 * heads * tiles * (count - 1) / count;
    }
    const double ns = kCuttingNs + kSummaryCost.of(cuts.most_tiles, summarised_tiles, multiprocessors) +
                      (kChainNsPerSegment * (parts - 1)) + kScanCost.of(cuts.most_tiles, all_tiles, multiprocessors);
    if (ns < best_ns) {
      best = cuts;
      best_ns = ns;
    }
  }
  return best;
}

}  // namespace moebius::cuda
