#include "backend/cuda/gemm_rules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <limits>
#include <span>

namespace moebius::cuda {
namespace {

// A linear's tile, and what a multiprocessor spends on it, in nanoseconds. Fitted to `bench_kernels linear` on an H100.
struct Option {
  GemmChoice choice;
  int tile_rows;
  double ns_per_depth;
  double ns_per_tile;
  int min_split_depth;
};

constexpr int kThinDepth = 2048;  // that a block fetches at once
constexpr Option kThin{{0, kThinTokens}, 16, 0.9, 100.0, kThinDepth};
constexpr std::array kPortableOptions{kThin, Option{{0, 32}, 64, 7.0, 1000.0, 256},
                                      Option{{0, 128}, 128, 19.0, 3000.0, 256}};
constexpr std::array kHopperOptions{kThin,
                                    Option{{1, 32}, 128, 3.0, 1200.0, 256},
                                    Option{{1, 64}, 128, 3.5, 1500.0, 256},
                                    Option{{1, 128}, 128, 5.8, 2000.0, 256},
                                    Option{{2, 64}, 256, 6.3, 1500.0, 256},
                                    Option{{2, 128}, 256, 10.3, 2500.0, 256},
                                    Option{{2, kWgmmaTokens}, 256, 12.5, 3000.0, 256}};

// Calls visit(choice, ns) with the time of each choice's busiest multiprocessor. Memory costs all of them the same.
template <typename Visit>
void estimate_linear(const Queue& queue, int rows, int features, int depth, int max_splits, Visit visit) {
  constexpr double kSumBytesPerNs = 1500.0;  // for writing a split's products and reading them back
  for (const Option& option : queue.hopper() ? std::span<const Option>(kHopperOptions) : kPortableOptions) {
    const int tiles = ceil_div(rows, option.choice.tile_tokens) * ceil_div(features, option.tile_rows);
    GemmChoice choice = option.choice;
    for (int splits = 1; splits == 1 || (splits <= max_splits && depth / splits >= option.min_split_depth);
         splits *= 2) {
      const int rounds = ceil_div(tiles * splits, queue.multiprocessors());
      choice.splits = splits;
      visit(choice, (rounds * (option.ns_per_tile + (option.ns_per_depth * depth / splits))) +
                        ((splits - 1) * 2.0 * rows * features / kSumBytesPerNs));
    }
  }
}

}  // namespace

std::string name(const GemmChoice& choice) {
  if (choice.consumers > 0) {
    return std::format("wgmma {}x{} / {}", 128 * choice.consumers, choice.tile_tokens, choice.splits);
  }
  return std::format("{} {} / {}", choice.tile_tokens == kThinTokens ? "thin" : "mma", choice.tile_tokens,
                     choice.splits);
}

std::vector<GemmChoice> linear_choices(const Queue& queue, int rows, int features, int depth, int max_splits) {
  std::vector<GemmChoice> choices;
  estimate_linear(queue, rows, features, depth, max_splits,
                  [&](const GemmChoice& choice, double) { choices.push_back(choice); });
  return choices;
}

GemmChoice choose_linear(const Queue& queue, int rows, int features, int depth, int max_splits) {
  // Only the thin kernel's blocks are small enough to move in beside the previous kernel's. That decides it if they
  // can hold most of the weights by the time that kernel ends.
  constexpr double kResidentElements = 160 * 1024;
  if (rows <= kThinTokens && 1.0 * features * depth <= kResidentElements * queue.multiprocessors()) {
    return {.tile_tokens = kThinTokens, .splits = std::max(std::min(depth / kThinDepth, max_splits), 1)};
  }
  GemmChoice best;
  double best_ns = std::numeric_limits<double>::max();
  estimate_linear(queue, rows, features, depth, max_splits, [&](const GemmChoice& choice, double ns) {
    if (ns < best_ns) {
      best = choice;
      best_ns = ns;
    }
  });
  return best;
}

int expert_tile_tokens(const Queue& queue, double mean_tokens) {
  if (mean_tokens <= 4.0) {
    return kThinTokens;
  }
  if (queue.hopper()) {
    return mean_tokens > kWgmmaTokens ? 2 * kWgmmaTokens : kWgmmaTokens;
  }
  return mean_tokens <= 40.0 ? 32 : 128;
}

GemmChoice choose_experts(const Queue& queue, GemmKind kind, double mean_tokens, int features) {
  const int tokens = expert_tile_tokens(queue, mean_tokens);
  if (tokens == kThinTokens || !queue.hopper()) {
    return {.tile_tokens = tokens, .busy_share = -std::expm1(-mean_tokens)};
  }
  // Two consumers load the tokens half as often, but the second may hang over a narrow expert's edge.
  const int shares = ceil_div(features, kind == GemmKind::kDown ? 128 : 64);
  return {.consumers = shares % 2 == 0 || shares > 8 ? 2 : 1, .tile_tokens = tokens};
}

void run_gemm(Queue& queue, const Gemm& gemm, const GemmChoice& choice, int max_tiles) {
  if (gemm.rows == 0) {
    return;
  }
  if (choice.consumers > 0) {
    gemm_wgmma(queue, gemm, choice.consumers, choice.tile_tokens, max_tiles);
  } else if (choice.tile_tokens == kThinTokens) {
    gemm_thin(queue, gemm, std::min(max_tiles, static_cast<int>(std::ceil(choice.busy_share * gemm.experts))));
  } else {
    gemm_mma(queue, gemm, choice.tile_tokens, max_tiles);
  }
}

}  // namespace moebius::cuda
