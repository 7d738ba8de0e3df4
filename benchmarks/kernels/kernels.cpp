// bench_kernels [FORMAT] [experts] [attention] [sampling] [linear] times CUDA kernels from a graph, and prints a line
// of JSON for each case. Weights and caches come from several layers in rotation, so that they are not found in L2.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <format>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <utility>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/cuda_device.h"
#include "backend/cuda/gemm_rules.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/stopwatch.h"
#include "base/bump_allocator.h"
#include "base/error.h"
#include "sum.h"

namespace moebius::cuda {
namespace {

constexpr int kLayers = 8;
constexpr int kMaxRows = 8192;

// One rank that has the whole card.
class Rank {
 public:
  Rank(const Dimensions& dimensions, std::size_t gibibytes)
      : arena_(watch_.zeros<std::byte>(gibibytes << 30U), gibibytes << 30U),
        memory_{dimensions, arena_, allocate_workspace(arena_.data(), dimensions, queue().multiprocessors())} {
    allocator_.reserve(memory_.workspace.bytes);
  }

  Queue& queue() { return watch_.queue(); }
  Ops& ops() { return *ops_; }
  [[nodiscard]] const Workspace& workspace() const { return memory_.workspace; }

  template <typename T>
  T* take(std::size_t count) {
    T* data = allocator_.take<T>(count);
    check(allocator_.used_bytes() <= arena_.size(), "the benchmark's operands fit its arena");
    return data;
  }
  template <typename T>
  T* put(const std::vector<T>& values) {
    T* data = take<T>(values.size());
    must(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, queue().stream()));
    must(cudaStreamSynchronize(queue().stream()));
    return data;
  }
  Bf16* random(int rows, int columns, float spread = 1.0F) {
    Bf16* data = take<Bf16>(std::size_t{1} * rows * columns);
    ops().fill(
        {.data = data, .rows = {0, rows}, .columns = {0, columns}, .seed = allocator_.used_bytes(), .spread = spread});
    return data;
  }

  // The first of `count` matrices, one after another.
  Matrix weights(const Format& format, int rows, int columns, int count = 1, bool by_columns = false) {
    constexpr float kSpread = 0.04F;
    if (!format.is_quantized()) {
      const auto [lines, length] = by_columns ? std::pair(columns, rows) : std::pair(rows, columns);
      return {random(count * lines, length, kSpread), lines, length, length};
    }
    const Packing packing = pack_matrix(format, rows, columns, by_columns ? columns : 0, by_columns);
    std::array<std::size_t, kPlanes> offsets{};
    std::ranges::transform(packing.bytes, offsets.begin(),
                           [&](std::size_t bytes) { return take<std::byte>(bytes * count) - arena_.data(); });
    const Packed packed = packing.at(arena_.data(), offsets);
    for (int i = 0; i < count; ++i) {
      ops().fill({.rows = {0, rows},
                  .columns = {0, columns},
                  .seed = offsets[0] + i,
                  .spread = kSpread,
                  .packed = packed_from(packed, 0, 0, i)});
    }
    return {.rows = rows, .columns = columns, .packed = packed};
  }

  // The time of one call. A card at its power limit slows by a tenth, so it rests from the previous case first.
  double microseconds(const std::function<void(int layer)>& call, int layers = kLayers) {
    std::this_thread::sleep_for(std::exchange(busy_, {}) * 4);
    const auto start = std::chrono::steady_clock::now();
    const double seconds = watch_.seconds([&] {
      for (int layer = 0; layer < layers; ++layer) {
        call(layer);
      }
    });
    busy_ = std::chrono::steady_clock::now() - start;
    return seconds * 1e6 / layers;
  }

 private:
  std::chrono::nanoseconds busy_ = std::chrono::milliseconds(100);  // with setting up
  Stopwatch watch_{has_hopper_code()};
  std::span<std::byte> arena_;
  RankMemory memory_;
  BumpAllocator allocator_{arena_.data(), 1024};
  std::unique_ptr<Ops> ops_ = make_ops(queue(), memory_);
};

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
void time_experts(const Format& format, std::string_view shape, int hidden, int width, int own, int fewest_tokens) {
  Dimensions dimensions = kQwen30B;
  dimensions.hidden = hidden;
  dimensions.expert_width = width;
  Rank rank(dimensions, 12);
  std::vector<ExpertWeights> weights;
  weights.reserve(kLayers);
  for (int layer = 0; layer < kLayers; ++layer) {
    weights.push_back({rank.weights(format, width, hidden, own), rank.weights(format, width, hidden, own),
                       rank.weights(format, hidden, width, own, true), own, width});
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

// A few random blocks, over and over.
std::byte* random_cache(Rank& rank, KvFormat format, std::size_t blocks) {
  const int head_size = kQwen30B.mixers[0].head_size;
  const std::size_t block_bytes = kv_block_bytes(format, head_size);
  if (format == KvFormat::kBf16) {
    return reinterpret_cast<std::byte*>(rank.random(static_cast<int>(blocks), kKvBlockLines * head_size));
  }
  std::mt19937 generator;
  std::uniform_real_distribution<float> uniform(-kLargestE4m3, kLargestE4m3);
  std::vector<std::uint8_t> some(61 * block_bytes, 0x3B);  // as a scale, about 1 / 350
  for (std::size_t block = 0; block < some.size(); block += block_bytes) {
    std::generate_n(&some[block], kv_scales_offset(head_size), [&] { return to_e4m3(uniform(generator)); });
  }
  const std::size_t bytes = blocks * block_bytes;
  auto* cache = reinterpret_cast<std::byte*>(rank.put(some));
  rank.take<std::byte>(bytes);
  for (std::size_t done = some.size(); done < bytes; done *= 2) {
    must(cudaMemcpyAsync(cache + done, cache, std::min(done, bytes - done), cudaMemcpyDefault, rank.queue().stream()));
  }
  return cache;
}

// All between the two projections: head norms, RoPE, the KV write and attention over shuffled pages.
void time_attention(int requests, int tokens, int new_tokens, KvFormat format) {
  const bool prefill = new_tokens > 1;
  const Dimensions& d = kQwen30B;
  Rank rank(d, 6);
  const int pages_per_slot = ceil_div(tokens, kPageTokens);
  std::vector<std::int32_t> table(std::size_t{1} * requests * pages_per_slot);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937());
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> slots;
  std::vector<Chunk> chunks;
  for (int slot = 0; slot < requests; ++slot) {
    chunks.push_back({slot * new_tokens, new_tokens});
    for (int position = tokens - new_tokens; position < tokens; ++position) {
      positions.push_back(position);
      slots.push_back(slot);
    }
  }
  const int rows = static_cast<int>(positions.size());
  const Norm norm{rank.random(1, d.mixers[0].head_size, 1.7F), 1e-6F};
  Attention attention{
      .qkv = rank.random(rows, (d.mixers[0].query_heads + (2 * d.mixers[0].kv_heads)) * d.mixers[0].head_size),
      .outputs = rank.workspace().attention.attended,
      .query_heads = d.mixers[0].query_heads,
      .kv_heads = d.mixers[0].kv_heads,
      .head_size = d.mixers[0].head_size,
      .query_norm = norm,
      .key_norm = norm,
      .rope_frequencies = rank.put(std::vector(d.mixers[0].head_size / 2, 0.01F)),
      .scale_log2 = 0.1275F,
      .kv = {nullptr, rank.put(table), pages_per_slot, format},
      .batch = {rows, prefill ? 0 : rows, prefill ? requests : 0, rank.put(positions), rank.put(slots),
                rank.put(chunks)},
      .counter = rank.workspace().tile_counter};
  std::vector<std::byte*> caches(requests * tokens > 1 << 18 ? 2 : kLayers);
  for (std::byte*& cache : caches) {
    cache = random_cache(rank, format, table.size() * d.mixers[0].kv_heads);
  }
  const double time = rank.microseconds([&](int layer) {
    attention.kv.pages = caches[layer % caches.size()];
    attend(rank.queue(), attention, rank.workspace().attention.partials);
  });
  const char* phase = prefill ? "prefill" : "decode";
  std::cout << std::format(R"({{"kernel":"{0}","case":"{1} x {2}{5}{4}","us":{3:.1f},"requests":{1},"tokens":{2}}})"
                           "\n",
                           phase, requests, tokens, time, format == KvFormat::kFp8 ? ", FP8" : "",
                           prefill && new_tokens < tokens ? std::format(", the last {}", new_tokens) : "");
}

void time_all_attention() {
  for (const KvFormat format : {KvFormat::kBf16, KvFormat::kFp8}) {
    for (const auto [requests, tokens] : std::initializer_list<std::pair<int, int>>{
             {1, 1024}, {1, 32768}, {3, 777}, {32, 1024}, {48, 1531}, {256, 1024}, {64, 8192}}) {
      time_attention(requests, tokens, 1, format);
    }
    time_attention(8, 1024, 1024, format);
    time_attention(1, 8192, 8192, format);
    time_attention(1, 32768, 2048, format);
  }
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
  const std::map<std::string, std::function<void()>> kernels = {{"experts", [&] { time_all_experts(format); }},
                                                                {"attention", time_all_attention},
                                                                {"sampling", time_sampling},
                                                                {"linear", [&] { time_all_linears(format); }}};
  const std::vector<std::string> names(argv + 1, argv + argc);
  if (names.empty() || !std::ranges::all_of(names, [&](const std::string& name) {
        return kernels.contains(name) || formats.contains(name);
      })) {
    std::cerr << "usage: bench_kernels [FORMAT] [experts] [attention] [sampling] [linear]\nformats:";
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
