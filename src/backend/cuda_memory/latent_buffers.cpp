#include "backend/cuda_memory/latent_buffers.h"

#include <algorithm>
#include <format>
#include <functional>

#include "base/error.h"
#include "base/limits.h"

namespace moebius::cuda {
namespace {

// A pass takes so many heads of the largest step, or more heads of fewer rows.
constexpr int kPassHeads = 16;
constexpr int kMostIndexRows = 2048;
constexpr std::size_t kMostScores = std::size_t{1} << 26U;

void require_indexer_kernels(int heads, int max_context) {
  check(heads <= kMaxIndexHeads, "a warp holds all of an indexer's heads");
  if (constexpr int kMostTokens = 1U << unsigned{kPositionBits}; heads > 0 && max_context > kMostTokens) {
    throw Error(
        std::format("a request could have {} tokens, and the CUDA kernels of sparse attention take at most {}; "
                    "lower --max-model-len",
                    max_context, kMostTokens));
  }
}

}  // namespace

LatentBuffers allocate_latent(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors) {
  const Dimensions& d = dimensions;
  const auto most = [&](const auto& size_of) {
    return d.most([&](const Mixer& m) { return m.kind == Mixer::Kind::kLatent ? std::invoke(size_of, m) : 0; });
  };
  const int heads = most(&Mixer::query_heads);
  if (heads == 0) {
    return {};
  }
  const int rows = std::max(d.max_tp_rows, d.max_ep_rows);
  const int head_size = most(&Mixer::head_size);
  const int value_size = most(&Mixer::value_size);
  const int query_rank = most(&Mixer::query_rank);
  const int index_heads = most([](const Mixer& m) { return m.indexer.heads; });
  require_indexer_kernels(index_heads, d.max_context);

  LatentBuffers b;
  b.lines = std::max(d.max_tp_rows * ceil_div(heads, d.ranks), d.max_ep_rows * heads);
  const std::size_t projected =
      (std::size_t{1} * rows * kAbsorbedSize) +
      std::max(std::size_t{1} * rows * (kIndexSize + query_rank), std::size_t{1} * b.lines * head_size);
  b.projected = {allocator.take<Bf16>(projected), projected};
  b.query_inputs = allocator.take<Bf16>(rows, query_rank);
  b.outputs = allocator.take<Bf16>(b.lines, value_size);

  // A step's decode rows take one pass.
  const int pass_lines = std::min(b.lines, std::max(kPassHeads * rows, heads * std::max(d.max_samples, 1)));
  const int partial_lines = 2 * std::max(kMostBlockLines * multiprocessors, heads);
  BumpAllocator absorbed = allocator;
  b.absorbed = {.lines = pass_lines,
                .queries = absorbed.take<Bf16>(pass_lines, kAbsorbedSize),
                .attended = absorbed.take<Bf16>(pass_lines, kLatentSize),
                .splits = absorbed.take<SplitUnit>(rows, 2),
                .partials = absorbed.take<Bf16>(partial_lines, kLatentSize),
                .log_sums = absorbed.take<float>(partial_lines)};

  BumpAllocator expanded = allocator;
  b.expanded = {.tokens = 2 * rows,
                .token_lines = 2 * pass_lines,
                .row_lines = pass_lines,
                .latents = expanded.take<Bf16>(2 * rows, kLatentSize),
                .rope_keys = expanded.take<Bf16>(2 * rows, kLatentRopeSize),
                .heads = expanded.take<Bf16>(2 * pass_lines, head_size - kLatentRopeSize + value_size),
                .suspended = expanded.take<float>(pass_lines, value_size + kSoftmaxFloats)};

  const int index_rows = index_heads > 0 ? std::min(rows, kMostIndexRows) : 0;
  const std::size_t scores = std::min(std::size_t{1} * index_rows * round_up(d.max_context, kPageTokens), kMostScores);
  BumpAllocator index = allocator;
  b.index = {.rows = index_rows,
             .score_count = scores,
             .queries = index.take<Bf16>(index_rows, index_heads * kIndexSize),
             .weights = index.take<Bf16>(index_rows, kMostWeightTerms * round_up(index_heads, 8)),
             .scores = index.take<std::uint32_t>(scores)};

  allocator = std::ranges::max({absorbed, expanded, index}, {}, &BumpAllocator::used_bytes);
  return b;
}

}  // namespace moebius::cuda
