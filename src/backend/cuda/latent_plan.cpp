#include "backend/cuda/latent_plan.h"

#include <algorithm>
#include <span>

namespace moebius::cuda::latent {
namespace {

// Fewer rows gain less than it costs to cut the absorbed ones around them in two.
constexpr int kLeastExpandedRows = 64;

// Estimates, as shares of the card's rate of arithmetic.
constexpr double kAbsorbedRate = 0.5;
constexpr double kExpandedRate = 0.4;
constexpr double kGemmRate = 0.8;

// Compares the multiplications of one head. Either form takes each of the chunk's own rows through latent_up once.
bool expansion_pays(const Mixer& mixer, int rows, int earlier_tokens, int multiprocessors) {
  if (rows < kLeastExpandedRows || !can_expand(mixer)) {
    return false;
  }
  const double absorbed = rows * (earlier_tokens + (rows / 2.0)) * (kAbsorbedSize + kLatentSize) / kAbsorbedRate;
  // A long context leaves a chunk alone in its passes, and it may have too few blocks for the card. Sparse attention
  // expands only short ones, and must plan alike on TP ranks with uneven heads, or their choices could differ.
  const int tiles = ceil_div(rows, kExpandedTileRows);
  const int blocks = tiles * mixer.query_heads;
  const double idling = mixer.indexer.tokens > 0 ? 1.0 : 1.0 * round_up(blocks, multiprocessors) / blocks;
  const double pairs = tiles * kExpandedTileRows * ((earlier_tokens * idling) + (rows / 2.0));
  const double expansion = 1.0 * earlier_tokens * kLatentSize * (mixer.head_size - kLatentRopeSize + mixer.value_size);
  return (pairs * (mixer.head_size + mixer.value_size) / kExpandedRate) + (expansion / kGemmRate) < absorbed;
}

}  // namespace

Plan::Plan(const Mixer& mixer, const Batch& batch, int multiprocessors, bool may_expand) : batch_(batch) {
  if (batch.decode_rows > 0) {
    absorbed_.push_back({.rows = {0, batch.decode_rows}});
  }
  if (batch.chunk_count > 0 && batch.host_chunks == nullptr) {
    absorbed_.push_back({{batch.decode_rows, batch.rows - batch.decode_rows}, {0, batch.chunk_count}});
    return;
  }
  for (int index = 0; index < batch.chunk_count; ++index) {
    const auto [first_row, rows] = batch.host_chunks[index];
    const int position = batch.host_positions[first_row];
    const int dense = mixer.indexer.tokens > 0 ? std::clamp(mixer.indexer.tokens - position, 0, rows) : rows;
    const int expanded = may_expand && expansion_pays(mixer, dense, position, multiprocessors) ? dense : 0;
    if (expanded > 0) {
      expanded_.push_back({first_row, expanded});
    }
    if (expanded < rows) {
      absorb(index, {first_row + expanded, rows - expanded});
    }
  }
}

void Plan::absorb(int chunk, Range rows) {
  if (absorbed_.empty() || absorbed_.back().chunks.count == 0 || absorbed_.back().rows.end() < rows.first) {
    absorbed_.push_back({.rows = {rows.first, 0}, .chunks = {chunk, 0}});
  }
  absorbed_.back().rows.count += rows.count;
  ++absorbed_.back().chunks.count;
}

std::vector<Run> Plan::cut(const Run& run, int most_rows) const {
  const auto chunks_up_to = [&](int row) {
    const std::span chunks = std::span(batch_.host_chunks, run.chunks.end()).subspan(run.chunks.first);
    return static_cast<int>(std::ranges::upper_bound(chunks, row, {}, &Chunk::first_row) - chunks.begin());
  };
  const int each = ceil_div(run.rows.count, ceil_div(run.rows.count, most_rows));
  std::vector<Run> parts;
  for (int first = run.rows.first; first < run.rows.end(); first += each) {
    const Range rows{first, std::min(each, run.rows.end() - first)};
    if (batch_.host_chunks == nullptr) {
      parts.push_back({rows, run.chunks});
      continue;
    }
    const int skipped = std::max(chunks_up_to(first) - 1, 0);
    parts.push_back({rows, {run.chunks.first + skipped, chunks_up_to(rows.end() - 1) - skipped}});
  }
  return parts;
}

int Plan::longest_context(const Run& run) const {
  return std::ranges::max(std::span(batch_.host_positions + run.rows.first, run.rows.count)) + 1;
}

std::vector<Pass> Plan::expanded(int most_tokens) const {
  std::vector<Pass> passes;
  for (const Range rows : expanded_) {
    const int position = batch_.host_positions[rows.first];
    for (int token = 0; token < position + rows.count;) {
      if (passes.empty() || passes.back().lines == most_tokens ||
          passes.back().count == std::ssize(passes.back().segments)) {
        passes.emplace_back();
      }
      Pass& pass = passes.back();
      const int finished_rows = std::max(token - position, 0);
      const Segment segment{.rows = {rows.first + finished_rows, rows.count - finished_rows},
                            .tokens = {token, std::min(position + rows.count - token, most_tokens - pass.lines)},
                            .first_line = pass.lines,
                            .first_tile = pass.tiles};
      pass.segments.at(pass.count++) = segment;
      pass.lines += segment.tokens.count;
      pass.tiles += ceil_div(segment.rows.count, kExpandedTileRows);
      token = segment.tokens.end();
    }
  }
  return passes;
}

}  // namespace moebius::cuda::latent
