// bench_kernels [FORMAT] KERNEL... times CUDA kernels from a graph, and prints a line
// of JSON for each case. Weights and caches come from several layers in rotation, so that they are not found in L2.
#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "attention.h"
#include "backend/cuda/gemm_rules.h"
#include "delta.h"
#include "latent.h"
#include "rank.h"
#include "routing.h"
#include "sum.h"

namespace moebius::cuda {
namespace {

constexpr int kMaxSamples = 256;
const Dimensions kQwen30B{.hidden = 2048,
                          .mixers = {{.query_heads = 32, .kv_heads = 4, .head_size = 128, .value_size = 128}},
                          .experts = 128,
                          .experts_per_token = 8,
                          .expert_width = 768,
                          .vocabulary = 151936,
                          .vocabulary_shard = 151936,
                          .max_tp_rows = kMaxRows,
                          .max_samples = kMaxSamples};

// Choices among all of a model's experts, of which the rank has the first `own`. Skewed ones follow Zipf's law.
std::vector<std::int32_t> draw_choices(std::mt19937& generator, int tokens, int own, bool skewed) {
  std::vector<std::int32_t> choices;
  std::vector<std::pair<float, int>> race(kQwen30B.experts);
  for (int token = 0; token < tokens; ++token) {
    for (int expert = 0; expert < kQwen30B.experts; ++expert) {
      const float rarity = skewed ? static_cast<float>((expert * 9 % kQwen30B.experts) + 1) : 1.0F;
      race[expert] = {std::exponential_distribution<float>()(generator) * rarity, expert};
    }
    std::ranges::partial_sort(race, race.begin() + kQwen30B.experts_per_token);
    for (int place = 0; place < kQwen30B.experts_per_token; ++place) {
      choices.push_back(race[place].second < own ? race[place].second : -1);
    }
  }
  return choices;
}

// The whole block: sorting, both products, the activation and the sum.
void time_experts(const Format& format, std::string_view shape, int hidden, int width, int own, int fewest_tokens,
                  bool biased = false) {
  Dimensions dimensions = kQwen30B;
  dimensions.hidden = hidden;
  dimensions.expert_width = width;
  Rank rank(dimensions, 12);
  std::vector<ExpertWeights> weights;
  weights.reserve(kLayers);
  for (int layer = 0; layer < kLayers; ++layer) {
    weights.push_back({rank.weights(format, width, hidden, own), rank.weights(format, width, hidden, own),
                       rank.weights(format, hidden, width, own, true), own, width});
    if (ExpertWeights& last = weights.back(); biased) {
      last.gate_up_bias = rank.random(own, 2 * width);
      last.gate_up_bias_stride = 2 * width;
      last.down_bias = rank.random(own, hidden);
      last.down_bias_stride = hidden;
      last.swiglu_limit = 7.0F;
    }
  }
  const Bf16* inputs = rank.random(kMaxRows, hidden);
  const float* routing_weights = rank.put(std::vector(std::size_t{kMaxRows} * dimensions.experts_per_token, 0.125F));
  Bf16* sums = rank.take<Bf16>(std::size_t{kMaxRows} * hidden);

  std::mt19937 generator;
  for (const auto [tokens, skewed] : std::initializer_list<std::pair<int, bool>>{{1, false},
                                                                                 {3, false},
                                                                                 {8, false},
                                                                                 {32, false},
                                                                                 {48, false},
                                                                                 {100, false},
                                                                                 {200, false},
                                                                                 {256, false},
                                                                                 {256, true},
                                                                                 {700, false},
                                                                                 {2048, false},
                                                                                 {2048, true},
                                                                                 {3000, false},
                                                                                 {8192, false},
                                                                                 {8192, true}}) {
    if (tokens < fewest_tokens) {
      continue;
    }
    std::vector<Routed> routed;
    std::string counts;
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::vector<std::int32_t> choices = draw_choices(generator, tokens, own, skewed);
      routed.push_back({inputs, rank.put(choices), routing_weights, tokens});
      for (int expert = 0; expert < own; ++expert) {
        counts += std::format("{},", std::ranges::count(choices, expert));
      }
    }
    counts.pop_back();
    const double whole = rank.microseconds([&](int layer) {
      sum_branch(rank.queue(), rank.ops().experts(routed[layer], weights[layer]), tokens, hidden, sums);
    });
    std::cout << std::format(
        R"({{"kernel":"experts","case":"{}, {} tokens{}","us":{:.1f},"hidden":{},"width":{},"experts":{},"counts":[{}]}})"
        "\n",
        shape, tokens, skewed ? ", skewed" : "", whole, hidden, width, own, counts);
  }
}

void time_all_experts(const Format& format) {
  time_experts(format, "30B", 2048, 768, 128, 1);
  time_experts(format, "235B TP8", 4096, 192, 128, 1);
  time_experts(format, "235B EP8", 4096, 1536, 16, 200);
}

// gpt-oss's sizes, with and without its biases and clamps.
void time_biased_experts(const Format& format) {
  time_experts(format, "gpt-oss TP8", 2880, 384, 128, 1, true);
  time_experts(format, "gpt-oss TP8, plain", 2880, 384, 128, 1);
  time_experts(format, "gpt-oss EP8", 2880, 2880, 16, 200, true);
  time_experts(format, "gpt-oss EP8, plain", 2880, 2880, 16, 200);
}

void time_sampling() {
  constexpr int kRows = kMaxSamples;
  Rank rank(kQwen30B, 2);
  float* logits = rank.take<float>(std::size_t{kRows} * kQwen30B.vocabulary);
  const int hidden = kQwen30B.hidden;
  rank.ops().logits(rank.random(kRows, hidden), kRows,
                    {rank.random(kQwen30B.vocabulary, hidden), kQwen30B.vocabulary, hidden, hidden},
                    6.0F / std::sqrt(static_cast<float>(hidden)), logits);  // a deviation of 2: a long tail
  for (const int rows : {1, kRows}) {
    for (const Sampling sampling : {Sampling{0.0F}, Sampling{0.7F}, Sampling{0.7F, 0.9F}, Sampling{0.7F, 0.8F, 20}}) {
      std::vector<SampleRow> each(rows, {sampling});
      for (int row = 0; row < rows; ++row) {
        each[row].position = row;
      }
      const SampleBatch samples{rank.put(each), rank.put(std::vector{rows}), rows, rank.take<TokenLogprob>(rows),
                                rank.take<TopTokens>(rows)};
      std::cout << std::format(
          R"({{"kernel":"sampling","case":"{} rows, temperature {}, top-p {}, top-k {}","us":{:.1f}}})"
          "\n",
          rows, sampling.temperature, sampling.top_p, sampling.top_k,
          rank.microseconds([&](int) { rank.ops().sample(logits, samples); }));
    }
  }
}

// The tile that the rules choose, beside every other. This is what the rules' constants are fitted to.
void time_linear(const Format& format, int features, int depth, int max_splits) {
  Rank rank(kQwen30B, 6);
  const int layers = std::clamp((1 << 27) / features / depth * (16 / traits_of(format.encoding).bits), 2, 32);
  std::vector<Matrix> weights(layers);
  for (Matrix& matrix : weights) {
    matrix = rank.weights(format, features, depth);
  }
  const Bf16* inputs = rank.random(kMaxRows, depth);
  Bf16* narrowed = rank.random(kMaxRows, depth);
  Gemm gemm{.features = features,
            .depth = depth,
            .outputs = rank.take<Bf16>(1 << 28),
            .counter = rank.workspace().tile_counter};
  for (const int rows : {1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192}) {
    const int splits = std::min(max_splits, (1 << 28) / features / rows);
    const auto time = [&](const GemmChoice& choice) {
      gemm.rows = rows;
      return rank.microseconds(
          [&](int layer) {
            gemm.weights[0] = weights[layer];
            gemm.inputs = choice.kernel == GemmKernel::kFp8 ? narrowed : inputs;
            if (choice.kernel == GemmKernel::kFp8) {
              narrow_rows(rank.queue(), {inputs, rows, depth, kLongestRun, narrowed});
            }
            run_gemm(rank.queue(), gemm, choice);
          },
          layers);
    };
    if (splits == 0) {
      continue;
    }
    std::string others;
    for (const GemmChoice& choice : linear_choices(rank.queue(), {rows, features, depth, splits, format})) {
      if (rows <= 16 * choice.tile_tokens || choice.tile_tokens >= 128) {
        others += std::format(R"("{}":{:.1f},)", name(choice), time(choice));
      }
    }
    others.pop_back();
    const GemmChoice chosen = choose_linear(rank.queue(), {rows, features, depth, splits, format});
    std::cout << std::format(R"({{"kernel":"linear","case":"{} x {} x {}","us":{:.1f},"chosen":"{}","choices":{{{}}}}})"
                             "\n",
                             rows, features, depth, time(chosen), name(chosen), others);
  }
}

void time_all_linears(const Format& format) {
  time_linear(format, 5120, 2048, 1);
  time_linear(format, 2048, 4096, 8);
  time_linear(format, 128, 2048, 1);
  time_linear(format, 151936, 2048, 1);
  time_linear(format, 1280, 4096, 1);
  time_linear(format, 4096, 1024, 8);
}

}  // namespace
}  // namespace moebius::cuda

int main(int argc, char** argv) {
  using namespace moebius::cuda;
  using moebius::Encoding;
  using moebius::Format;
  const std::map<std::string, Format> formats = {{"bf16", {}},
                                                 {"fp8", {Encoding::kFp8Block, 128, true}},
                                                 {"fp8-weights", {Encoding::kFp8Block, 128}},
                                                 {"int4", {Encoding::kInt4, 32}},
                                                 {"int4-zeros", {Encoding::kInt4Wide, 128}},
                                                 {"mxfp4", {Encoding::kMxfp4, 32}},
                                                 {"nvfp4", {Encoding::kNvfp4, 16}}};
  Format format;
  const std::map<std::string, std::function<void()>> kernels = {
      {"experts", [&] { time_all_experts(format); }},
      {"biased-experts", [&] { time_biased_experts(format); }},
      {"attention", time_plain_attention},
      {"heads", time_varied_attention},
      {"delta", time_all_delta},
      {"latent", [&] { time_dense_latents(format); }},
      {"sparse", [&] { time_sparse_latents(format); }},
      {"routing", time_all_routing},
      {"sampling", time_sampling},
      {"linear", [&] { time_all_linears(format); }}};
  const std::vector<std::string> names(argv + 1, argv + argc);
  if (names.empty() || !std::ranges::all_of(names, [&](const std::string& name) {
        return kernels.contains(name) || formats.contains(name);
      })) {
    std::cerr << "usage: bench_kernels [FORMAT] KERNEL...\nkernels:";
    for (const auto& [name, value] : kernels) {
      std::cerr << ' ' << name;
    }
    std::cerr << "\nformats:";
    for (const auto& [name, value] : formats) {
      std::cerr << ' ' << name;
    }
    std::cerr << '\n';
    return 2;
  }
  try {
    for (const std::string& name : names) {
      if (formats.contains(name)) {
        format = formats.at(name);
      } else {
        kernels.at(name)();
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
