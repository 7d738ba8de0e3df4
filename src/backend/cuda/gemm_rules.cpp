#include "backend/cuda/gemm_rules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <limits>
#include <span>

namespace moebius::cuda {
namespace {

using enum GemmKernel;

// A linear's tile, and what a multiprocessor spends on it, in nanoseconds. Fitted to `bench_kernels linear`.
struct Option {
  GemmChoice choice;
  int tile_rows;
  double ns_per_depth;
  double ns_per_tile;
  int min_split_depth = 256;
};

constexpr bool kTall = true;
constexpr int kThinDepth = 2048;  // that a block fetches at once
constexpr Option kThinOption{{kThin}, 16, 0.9, 100.0, kThinDepth};
constexpr std::array kPortableOptions{kThinOption, Option{{kPortable, 32}, 64, 7.0, 1000.0},
                                      Option{{kPortable, 128}, 128, 19.0, 3000.0}};
constexpr std::array kHopperOptions{kThinOption,
                                    Option{{kHopper, 32}, 128, 3.0, 1200.0},
                                    Option{{kHopper, 64}, 128, 3.5, 1500.0},
                                    Option{{kHopper, 128}, 128, 5.8, 2000.0},
                                    Option{{kHopper, 64, kTall}, 256, 6.3, 1500.0},
                                    Option{{kHopper, 128, kTall}, 256, 10.3, 2500.0},
                                    Option{{kHopper, kWgmmaTokens, kTall}, 256, 12.5, 3000.0}};
constexpr std::array kPackedHopperOptions{Option{{kThin}, 16, 0.7, 150.0, kThinDepth},
                                          Option{{kThin, kThinTokens, kTall}, 32, 1.05, 150.0, kThinDepth},
                                          Option{{kThin, 2 * kThinTokens, kTall}, 32, 1.2, 200.0, kThinDepth},
                                          Option{{kPortable, 32}, 64, 4.8, 1500.0, 512},
                                          Option{{kHopper, 64, kTall}, 256, 8.8, 1500.0},
                                          Option{{kHopper, kPackedTokens, kTall}, 256, 11.3, 2500.0},
                                          Option{{kFp8, 64}, 256, 4.0, 3000.0, 512},
                                          Option{{kFp8, kFp8Tokens}, 256, 6.2, 3500.0, 512}};

std::span<const Option> options_for(const Queue& queue, const Format& format) {
  if (!queue.hopper()) {
    return kPortableOptions;
  }
  return format.is_quantized() ? std::span<const Option>(kPackedHopperOptions) : kHopperOptions;
}

// Calls visit(choice, ns) with the time of each choice's busiest multiprocessor. Memory costs all of them the same.
template <typename Visit>
void estimate_linear(const Queue& queue, const LinearShape& shape, Visit visit) {
  constexpr double kSumBytesPerNs = 1500.0;  // for writing a split's products and reading them back
  constexpr double kNarrowingNs = 2000.0;
  const auto [rows, features, depth, max_splits, format, may_widen] = shape;
  for (const Option& option : options_for(queue, format)) {
    GemmChoice choice = option.choice;
    if (choice.kernel == kFp8 && !format.fp8_inputs) {
      continue;
    }
    const int tiles = ceil_div(rows, choice.tile_tokens) * ceil_div(features, option.tile_rows);
    for (int splits = 1; splits == 1 || (splits <= max_splits && depth / splits >= option.min_split_depth);
         splits *= 2) {
      const int rounds = ceil_div(tiles * splits, queue.multiprocessors());
      choice.splits = splits;
      visit(choice, (rounds * (option.ns_per_tile + (option.ns_per_depth * depth / splits))) +
                        ((splits - 1) * 2.0 * rows * features / kSumBytesPerNs) +
                        (choice.kernel == kFp8 ? kNarrowingNs : 0.0));
    }
  }
}

// That an expert may expect. The more work a larger tile takes besides its products, the later it pays.
double most_thin_tokens(const Queue& queue, const Format& format) {
  if (!format.is_quantized()) {
    return 4.0;
  }
  return format.fp8_inputs && queue.hopper() ? 7.0 : 9.0;
}

// For one of an expert's products, whose weights are so many slabs of a Hopper consumer's rows.
GemmChoice choose_product(const Queue& queue, const Format& format, int slabs, double mean_tokens) {
  if (!queue.hopper()) {
    return {kPortable, mean_tokens <= 40.0 ? 32 : 128};
  }
  if (format.fp8_inputs) {
    return {kFp8, kFp8Tokens};
  }
  if (format.is_quantized()) {
    return {kHopper, kPackedTokens, kTall};
  }
  // Two consumers load the tokens half as often, but the second may hang over a narrow expert's edge.
  return {kHopper, mean_tokens > kWgmmaTokens ? 2 * kWgmmaTokens : kWgmmaTokens, slabs % 2 == 0 || slabs > 8};
}

}  // namespace

std::string name(const GemmChoice& choice) {
  constexpr std::array kNames{"thin", "portable", "hopper", "fp8"};
  return std::format("{} {}{} / {}", kNames.at(static_cast<int>(choice.kernel)), choice.tile_tokens,
                     choice.tall ? " tall" : "", choice.splits);
}

std::vector<GemmChoice> linear_choices(const Queue& queue, const LinearShape& shape) {
  std::vector<GemmChoice> choices;
  estimate_linear(queue, shape, [&](const GemmChoice& choice, double) { choices.push_back(choice); });
  return choices;
}

GemmChoice choose_linear(const Queue& queue, const LinearShape& shape) {
  // Only the thin kernel's blocks are small enough to move in beside the previous kernel's, and to spread any matrix
  // evenly over the card.
  if (shape.rows <= kThinTokens) {
    const int splits = std::max(std::min(shape.depth / kThinDepth, shape.max_splits), 1);
    const bool tall = shape.format.is_quantized() && shape.features * splits > 16 * queue.multiprocessors();
    return {.tall = tall, .splits = splits};
  }
  // Widening in registers is repeated for every tile of tokens, and makes Hopper's product a quarter slower.
  constexpr int kWideningRows = 2048;
  if (queue.hopper() && shape.format.is_quantized() && !shape.format.fp8_inputs && shape.may_widen &&
      shape.rows >= kWideningRows) {
    GemmChoice choice = choose_linear(queue, {shape.rows, shape.features, shape.depth, shape.max_splits});
    choice.widens_first = true;
    return choice;
  }
  GemmChoice best;
  double best_ns = std::numeric_limits<double>::max();
  estimate_linear(queue, shape, [&](const GemmChoice& choice, double ns) {
    if (ns < best_ns) {
      best = choice;
      best_ns = ns;
    }
  });
  return best;
}

ExpertChoice choose_experts(const Queue& queue, const ExpertWeights& weights, double mean_tokens) {
  if (mean_tokens <= most_thin_tokens(queue, weights.gate.packed.format)) {
    const GemmChoice thin{.busy_share = -std::expm1(-mean_tokens)};
    return {.gate_up = thin, .down = thin};
  }
  // Tokens are narrowed, and dispatched, in the longest runs.
  Format gate_format = weights.gate.packed.format;
  gate_format.fp8_inputs &= weights.gate.packed.scales.run == kLongestRun;
  const GemmChoice gate_up = choose_product(queue, gate_format, ceil_div(weights.width, 64), mean_tokens);
  // Only the FP8 kernel writes FP8 activations, and only where BF16 ones would fit.
  Format down_format = weights.down.packed.format;
  down_format.fp8_inputs &= gate_up.kernel == kFp8 && fp8_row_bytes(weights.width, kBand) <= 2 * weights.width;
  const GemmChoice down = choose_product(queue, down_format, ceil_div(weights.gate.columns, 128), mean_tokens);
  const int granule = gate_up.kernel == kFp8 ? 64 : (weights.gate.is_quantized() ? 32 : 16);
  ExpertChoice choice{std::min(gate_up.tile_tokens, down.tile_tokens), granule, gate_up, down};
  choice.gate_up.tile_tokens = choice.down.tile_tokens = choice.tile_tokens;
  return choice;
}

void run_gemm(Queue& queue, Gemm gemm, const GemmChoice& choice, int max_tiles) {
  if (gemm.rows == 0) {
    return;
  }
  gemm.splits = choice.splits;
  gemm.output_stride = std::max(gemm.output_stride, gemm.features);
  const bool packed = gemm.weights[0].is_quantized();
  switch (choice.kernel) {
    case kThin: {
      const int tiles = gemm.kind == GemmKind::kLinear
                            ? ceil_div(gemm.rows, choice.tile_tokens)
                            : std::min(max_tiles, static_cast<int>(std::ceil(choice.busy_share * gemm.experts)));
      return packed ? gemm_stream(queue, gemm, choice.tile_tokens, choice.tall, tiles) : gemm_thin(queue, gemm, tiles);
    }
    case kPortable:
      return (packed ? gemm_portable_packed : gemm_portable)(queue, gemm, choice.tile_tokens, max_tiles);
    case kHopper:
      return packed ? gemm_hopper_packed(queue, gemm, choice.tile_tokens, max_tiles)
                    : gemm_hopper(queue, gemm, choice.tall ? 2 : 1, choice.tile_tokens, max_tiles);
    case kFp8:
      return gemm_fp8(queue, gemm, choice.tile_tokens, max_tiles);
  }
}

}  // namespace moebius::cuda
