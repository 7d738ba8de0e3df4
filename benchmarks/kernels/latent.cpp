#include "latent.h"

#include <format>
#include <iostream>
#include <numeric>
#include <random>

#include "backend/cuda/kernels/latent/latent.h"
#include "rank.h"

namespace moebius::cuda {
namespace {

constexpr int kHidden = 7168;

// Each request has `tokens`, of which the last `rows` are new.
struct LatentCase {
  int requests;
  int tokens;
  int rows = 1;
};

// DeepSeek-V3's.
Mixer mixer_of(int heads, Indexer indexer = {}) {
  return {.kind = Mixer::Kind::kLatent,
          .query_heads = heads,
          .kv_heads = 1,
          .head_size = 192,
          .value_size = 128,
          .rope = {.size = kLatentRopeSize, .interleaved = true},
          .scale = 0.135F,
          .query_rank = 1536,
          .indexer = indexer};
}

LatentWeights random_weights(Rank& rank, const Mixer& mixer, const Format& format) {
  const auto norm = [&](int size) { return Norm{rank.random(1, size), 1e-6F}; };
  LatentWeights weights{
      .mixer = mixer,
      .query_down = rank.weights(format, mixer.query_rank, kHidden),
      .query_norm = norm(mixer.query_rank),
      .query = rank.weights(format, mixer.query_width(), mixer.query_rank),
      .latent_down = rank.weights(format, kAbsorbedSize, kHidden),
      .latent_norm = norm(kLatentSize),
      .latent_up =
          rank.weights({}, mixer.query_heads * (mixer.head_size - kLatentRopeSize + mixer.value_size), kLatentSize),
      .output = rank.weights(format, kHidden, mixer.output_width()),
      .rope_frequencies = rank.put(std::vector(kLatentRopeSize / 2, 0.01F))};
  if (mixer.indexer.heads > 0) {
    weights.indexer = {.query = rank.weights(format, mixer.indexer.heads * kIndexSize, mixer.query_rank),
                       .key = rank.weights(format, kIndexSize, kHidden),
                       .key_norm = norm(kIndexSize),
                       .key_bias = rank.random(1, kIndexSize),
                       .weights = rank.weights({}, mixer.indexer.heads, kHidden)};
    weights.chosen_tokens = rank.take<std::int32_t>(std::size_t{kMaxRows} * mixer.indexer.tokens);
  }
  return weights;
}

// The whole mixer with its projections, over shuffled pages. For dense decodes, also the pass over the cache by itself.
void time_latents(const Mixer& mixer, const Format& format, KvFormat kv_format, const LatentCase& shape) {
  const auto [requests, tokens, new_tokens] = shape;
  Rank rank({.hidden = kHidden,
             .mixers = {mixer},
             .max_tp_rows = kMaxRows,
             .max_context = 163840,
             .max_samples = 256,
             .fp8_inputs = format.fp8_inputs},
            16);
  const int pages_per_slot = ceil_div(tokens, kPageTokens);
  std::vector<std::int32_t> table(std::size_t{1} * requests * pages_per_slot);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937());
  const int rows = requests * new_tokens;
  std::vector<std::int32_t> positions(rows);
  std::vector<std::int32_t> slots(rows);
  std::vector<Chunk> chunks;
  for (int row = 0; row < rows; ++row) {
    positions[row] = tokens - new_tokens + (row % new_tokens);
    slots[row] = row / new_tokens;
    if (new_tokens > 1 && row % new_tokens == 0) {
      chunks.push_back({row, new_tokens});
    }
  }
  const Batch batch{.rows = rows,
                    .decode_rows = chunks.empty() ? rows : 0,
                    .chunk_count = static_cast<int>(chunks.size()),
                    .positions = rank.put(positions),
                    .slots = rank.put(slots),
                    .chunks = rank.put(chunks),
                    .host_positions = positions.data(),
                    .host_chunks = chunks.data()};

  // Any bytes will do as FP8 codes, under scales as small as these.
  const float spread = kv_format == KvFormat::kFp8 ? 0.004F : 1.0F;
  const LatentBlock block(kv_format, mixer.indexer.heads > 0);
  const std::int32_t* page_table = rank.put(table);
  std::vector<LatentWeights> weights;
  std::vector<KvLayer> caches;
  for (int layer = 0; layer < kLayers; ++layer) {
    weights.push_back(random_weights(rank, mixer, format));
    Bf16* pages = rank.random(static_cast<int>(table.size()), block.bytes / 2, spread);
    caches.push_back({reinterpret_cast<std::byte*>(pages), page_table, pages_per_slot, kv_format});
  }
  const auto report = [&](std::string_view kernel, double time) {
    std::cout << std::format(R"({{"kernel":"{}","case":"{} heads, {} x {}{}{}","us":{:.1f}}})"
                             "\n",
                             kernel, mixer.query_heads, requests, tokens,
                             new_tokens > 1 && new_tokens < tokens ? std::format(", the last {}", new_tokens) : "",
                             kv_format == KvFormat::kFp8 ? ", FP8" : "", time);
  };
  const Bf16* inputs = rank.random(rows, kHidden);
  const bool sparse = mixer.indexer.tokens > 0;
  report(std::format("{} {} layer", sparse ? "sparse" : "latent", chunks.empty() ? "decode" : "prefill"),
         rank.microseconds([&](int i) { rank.ops().latent_attention(inputs, weights[i], caches[i], batch); }));
  if (chunks.empty() && !sparse) {  // with the absorbed queries that those layers left
    report("latent decode", rank.microseconds([&](int i) {
      const latent::Layer layer{
          .mixer = mixer, .scale_log2 = mixer.scale, .kv = caches[i], .block = block, .batch = batch};
      latent::attend_absorbed(rank.queue(), layer, {.rows = {0, rows}}, rank.workspace().latent.absorbed);
    }));
  }
}

void time_cases(const Format& format, const Indexer& indexer, std::initializer_list<LatentCase> cases) {
  for (const KvFormat kv_format : {KvFormat::kBf16, KvFormat::kFp8}) {
    for (const int heads : {16, 128}) {
      for (const LatentCase& shape : cases) {
        time_latents(mixer_of(heads, indexer), format, kv_format, shape);
      }
    }
  }
}

}  // namespace

void time_dense_latents(const Format& format) {
  time_cases(format, {},
             {{1, 1024},
              {1, 65536},
              {32, 1024},
              {256, 1024},
              {64, 8192},
              {8, 1024, 1024},
              {1, 32768, 128},
              {1, 32768, 512},
              {1, 32768, 8192}});
}

void time_sparse_latents(const Format& format) {
  time_cases(format, {.tokens = 2048, .heads = 64},
             {{1, 1024}, {1, 4096}, {1, 65536}, {8, 4096}, {8, 65536}, {8, 1024, 1024}, {1, 65536, 2048}});
}

}  // namespace moebius::cuda
