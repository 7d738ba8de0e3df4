#include "backend/cuda_memory/workspace.h"

#include <algorithm>
#include <format>

#include "backend/cuda_memory/exact_buffers.h"
#include "base/bump_allocator.h"
#include "base/error.h"
#include "device/operands.h"

namespace moebius::cuda {

Workspace allocate_workspace(std::byte* base, const Dimensions& dimensions, int multiprocessors) {
  const Dimensions& d = dimensions;
  const std::size_t tp_rows = d.max_tp_rows;
  const std::size_t ep_rows = d.max_ep_rows;
  const std::size_t rows = std::max(tp_rows, ep_rows);
  const std::size_t arriving_rows = d.experts > 0 ? ep_rows * d.ranks : 0;  // if every rank's tokens all come here
  const std::size_t expert_rows = std::max(rows, arriving_rows);
  const std::size_t k = d.experts_per_token;
  if (constexpr std::size_t kMaxRows = 480'000; expert_rows > kMaxRows) {  // a grid has at most 65,535 rows of blocks
    throw Error(
        std::format("a step could bring {} tokens to one rank, and the CUDA kernels take at most {}; lower "
                    "--max-num-batched-tokens",
                    expert_rows, kMaxRows));
  }

  BumpAllocator allocator(base, 1024);
  Workspace w;
  w.signals = allocator.take<Signals>(multiprocessors, kMaxExchangeBlocksPerMultiprocessor);
  for (Bf16*& inbox : w.inboxes) {
    inbox = allocator.take<Bf16>(
        std::max(reduce_inbox_elements(d.ranks, d.max_tp_rows, d.hidden), arriving_rows * d.hidden));
  }
  w.arriving_experts = allocator.take<std::int32_t>(arriving_rows, k);
  w.arriving_weights = allocator.take<float>(arriving_rows, k);
  w.sent = allocator.take<std::int32_t>(arriving_rows);

  w.tile_counter = allocator.take<unsigned>(1);

  const BumpAllocator before_mixers = allocator;
  const auto overlap = [&](const auto& allocate) {
    BumpAllocator own = before_mixers;
    const auto buffers = allocate(own, dimensions, multiprocessors);
    if (own.used_bytes() > allocator.used_bytes()) {
      allocator = own;
    }
    return buffers;
  };
  w.attention = overlap(allocate_attention);
  w.latent = overlap(allocate_latent);
  w.delta = overlap(allocate_delta);

  w.router_logits = allocator.take<float>(rows, round_up(d.experts, 8));
  w.choices = allocator.take<std::int32_t>(rows, k);
  w.routing_weights = allocator.take<float>(rows, k);
  w.groups = {.pairs = allocator.take<std::int32_t>(d.experts, expert_rows),
              .tiles = allocator.take<TokenTile>(d.experts + (expert_rows * k / kThinTokens)),
              .totals = allocator.take<GroupTotals>(1)};
  w.group_counters = allocator.take<std::int32_t>(kMaxExperts + 1);
  w.activations = allocator.take<Bf16>(std::max(tp_rows * d.expert_width / d.ranks, arriving_rows * d.expert_width), k);

  if (const std::size_t intermediate = std::max(tp_rows * d.tp_mlp_width, ep_rows * d.ep_mlp_width); intermediate > 0) {
    w.mlp_elements = std::max((2 * intermediate) + (rows * kMlpScaleColumns), rows * d.hidden);
    w.mlp_stages = {allocator.take<Bf16>(w.mlp_elements), allocator.take<Bf16>(intermediate)};
    const auto narrowed = [&](std::size_t count, int width) {
      return d.fp8_inputs ? count * fp8_row_bytes(std::max(width, d.hidden), kBand) / sizeof(Bf16) : 0;
    };
    const std::size_t size = std::max(narrowed(tp_rows, d.tp_mlp_width), narrowed(ep_rows, d.ep_mlp_width));
    w.mlp_narrowed = {allocator.take<Bf16>(size), size};
  }

  w.term_rows = static_cast<int>(expert_rows * std::max<std::size_t>(k, 1));
  w.terms = allocator.take<Bf16>(w.term_rows, d.hidden);
  w.surveys = allocator.take<Survey>(d.max_samples, kSurveySlices);
  w.exact = allocator.take<std::byte>(0);
  allocate_exact(allocator, dimensions);
  w.bytes = allocator.used_bytes();
  return w;
}

}  // namespace moebius::cuda
