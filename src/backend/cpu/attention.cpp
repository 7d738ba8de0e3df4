// Attention. Decode and prefill take the same path: a task holds some rows of one request and some query heads of
// one KV head, and takes them through the cache together with a running softmax.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/project.h"
#include "backend/cpu/rows.h"
#include "base/error.h"

namespace moebius::cpu {
namespace {

enum class Side : std::uint8_t { kKeys, kValues };

// A block's keys, or its values.
struct Lines {
  std::byte* data = nullptr;
  Bf16* scales = nullptr;  // in FP8

  [[nodiscard]] Bf16* values() const { return reinterpret_cast<Bf16*>(data); }
  [[nodiscard]] std::uint8_t* codes() const { return reinterpret_cast<std::uint8_t*>(data); }
};

// What makes queries, keys or values.
struct Projection {
  Matrix matrix;
  const Bf16* bias = nullptr;
  Norm norm;
  Range own_heads;  // among the matrix's, if the norm spans heads
};

void add_bias(const Bf16* bias, int column, std::span<float> values) {
  if (bias != nullptr) {
    add_widened(bias + column, values);
  }
}

void normalize(std::span<float> values, float factor, const Bf16* weights) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] *= factor * to_float(weights[i]);
  }
}

// Returns the scale.
Bf16 quantize_line(std::span<const float> values, float given_scale, std::uint8_t* codes) {
  std::uint32_t largest = 0;  // as bits, among which a NaN's are the largest
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(std::abs(value)));
  }
  const Bf16 scale = kv_scale(std::bit_cast<float>(largest), given_scale);
  const float inverse = 1.0F / to_float(scale);
  std::ranges::transform(values, codes, [inverse](float value) { return to_e4m3(value * inverse); });
  return scale;
}

class Attention {
 public:
  Attention(Rank& rank, const AttentionWeights& weights, const KvLayer& kv, const Batch& batch)
      : rank_(rank),
        weights_(weights),
        kv_(kv),
        batch_(batch),
        head_size_(weights.mixer.head_size),
        kv_heads_(weights.value.rows / head_size_),
        group_(weights.output.columns / weights.value.rows) {}

  // Fills the workspace's queries and this step's slots of the cache.
  void project_heads(const Bf16* inputs) {
    rank_.thread_pool.for_each(batch_.rows, kLightRows, [&](int row, int /*thread*/) { find_rotation(row); });
    const Projection queries{
        weights_.query, weights_.query_bias, weights_.query_norm, {weights_.first_query_head, kv_heads_ * group_}};
    const Projection keys{weights_.key, weights_.key_bias, weights_.key_norm, {weights_.first_kv_head, kv_heads_}};
    for_each_head(inputs, queries, [&](int row, int head, std::span<float> values) {
      rotate(row, values);
      narrow(values, query(row, head));
    });
    for_each_head(inputs, keys, [&](int row, int head, std::span<float> values) {
      rotate(row, values);
      take_off_offsets(head, values);
      cache(row, head, Side::kKeys, values);
    });
    for_each_head(inputs, {weights_.value, weights_.value_bias},
                  [&](int row, int head, std::span<float> values) { cache(row, head, Side::kValues, values); });
  }

  // Replaces each query by what it reads from the cache.
  void attend() {
    const int tiles = cut_tiles();
    // Heads share their reading of the cache, unless that would leave threads idle.
    const int parts =
        std::clamp(rank_.thread_pool.pieces_for(3 * tiles * kv_heads_), ceil_div(group_, kTileQueries), group_);
    rank_.thread_pool.run(tiles * kv_heads_ * parts, [&](int task, int thread) {
      // Backwards, because a chunk's last tiles take the longest.
      const Chunk tile = rank_.workspace.tiles[tiles - 1 - (task / parts % tiles)];
      Range heads = even_part(group_, parts, task % parts);
      heads.first += task / parts / tiles * group_;
      attend_tile(tile, heads, rank_.workspace.scratch[thread]);
    });
  }

 private:
  struct RunningSoftmax {
    float largest = std::numeric_limits<float>::lowest();
    float total = 0.0F;
  };

  [[nodiscard]] Bf16* query(int row, int head) const {
    return row_of(row_of(rank_.workspace.queries, row, weights_.output.columns), head, head_size_);
  }

  [[nodiscard]] bool is_fp8() const { return kv_.format == KvFormat::kFp8; }

  // Of the page in which the request of `row` keeps a token.
  [[nodiscard]] Lines lines(int row, int position, int kv_head, Side side) const {
    const std::ptrdiff_t page = row_of(kv_.page_table, batch_.slots[row], kv_.pages_per_slot)[position / kPageTokens];
    std::byte* block = row_of(kv_.pages, (page * kv_heads_) + kv_head, kv_block_bytes(kv_.format, head_size_));
    const int first = static_cast<int>(side) * kPageTokens;
    return {.data = row_of(block, first, kv_line_bytes(kv_.format, head_size_)),
            .scales = is_fp8() ? reinterpret_cast<Bf16*>(block + kv_scales_offset(head_size_)) + first : nullptr};
  }

  void take_off_offsets(int kv_head, std::span<float> key) const {
    for (int i = 0; is_fp8() && weights_.key_offsets() != nullptr && i < head_size_; ++i) {
      if (is_slow_channel(weights_.rope_frequencies[i % (head_size_ / 2)])) {
        key[i] -= to_float(row_of(weights_.key_offsets(), kv_head, head_size_)[i]);
      }
    }
  }

  void cache(int row, int kv_head, Side side, std::span<const float> values) const {
    const Lines page = lines(row, batch_.positions[row], kv_head, side);
    const int slot = batch_.positions[row] % kPageTokens;
    if (is_fp8()) {
      const Bf16 given =
          kv_.given_scales != nullptr ? kv_.given_scales[(2 * kv_head) + static_cast<int>(side)] : Bf16{};
      page.scales[slot] = quantize_line(values, to_float(given), row_of(page.codes(), slot, head_size_));
    } else {
      narrow(values, row_of(page.values(), slot, head_size_));
    }
  }

  // Calls sink(row, head, values) for each of the rank's heads, with its bias and norm applied.
  template <typename Sink>
  void for_each_head(const Bf16* inputs, const Projection& projection, const Sink& sink) {
    const Norm& norm = projection.norm;
    if (norm.weight != nullptr && weights_.mixer.norms_span_heads) {
      norm_across_heads(inputs, projection, sink);
      return;
    }
    project(rank_, inputs, batch_.rows, projection.matrix, head_size_,
            [&](int row, int column, std::span<float> values) {
              add_bias(projection.bias, column, values);
              for (int i = 0; batch_.positions[row] != kPadding && i < std::ssize(values); i += head_size_) {
                const std::span head = values.subspan(i, head_size_);
                if (norm.weight != nullptr) {
                  normalize(head, inverse_rms(head, norm.epsilon), norm.weight);
                }
                sink(row, (column + i) / head_size_, head);
              }
            });
  }

  template <typename Sink>
  void norm_across_heads(const Bf16* inputs, const Projection& projection, const Sink& sink) {
    const int width = projection.matrix.rows;
    project(rank_, inputs, batch_.rows, projection.matrix, head_size_,
            [&](int row, int column, std::span<float> values) {
              add_bias(projection.bias, column, values);
              std::ranges::copy(values, row_of(rank_.workspace.all_heads, row, width) + column);
            });
    rank_.thread_pool.for_each(batch_.rows, kLightRows, [&](int row, int /*thread*/) {
      const std::span heads(row_of(rank_.workspace.all_heads, row, width), width);
      const float factor = inverse_rms(heads, projection.norm.epsilon);
      for (int i = 0; batch_.positions[row] != kPadding && i < projection.own_heads.count; ++i) {
        const int column = (projection.own_heads.first + i) * head_size_;
        const std::span head = heads.subspan(column, head_size_);
        normalize(head, factor, projection.norm.weight + column);
        sink(row, i, head);
      }
    });
  }

  void find_rotation(int row) const {
    const int half = head_size_ / 2;
    float* rotation = row_of(rank_.workspace.rotations, row, head_size_);
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(batch_.positions[row]) * weights_.rope_frequencies[i];
      rotation[i] = std::cos(angle);
      rotation[half + i] = std::sin(angle);
    }
  }

  void rotate(int row, std::span<float> head) const {
    const int half = head_size_ / 2;
    const float* rotation = row_of(rank_.workspace.rotations, row, head_size_);
    for (int i = 0; i < half; ++i) {
      const float x = head[i];
      const float y = head[half + i];
      head[i] = (x * rotation[i]) - (y * rotation[half + i]);
      head[half + i] = (y * rotation[i]) + (x * rotation[half + i]);
    }
  }

  [[nodiscard]] int cut_tiles() const {
    const int tile_rows = std::max(1, kTileQueries / group_);
    int count = 0;
    for (int row = 0; row < batch_.decode_rows; ++row) {
      if (batch_.positions[row] != kPadding) {
        rank_.workspace.tiles[count++] = {.first_row = row, .rows = 1};
      }
    }
    for (const Chunk& chunk : std::span(batch_.chunks, batch_.chunk_count)) {
      for (int row = 0; row < chunk.rows; row += tile_rows) {
        rank_.workspace.tiles[count++] = {chunk.first_row + row, std::min(tile_rows, chunk.rows - row)};
      }
    }
    return count;
  }

  // Turns the first `visible` scores into weights and the rest into zeros, and rescales what `output` holds so far.
  void weigh(std::span<float> scores, int visible, RunningSoftmax& softmax, std::span<float> output) const {
    std::ranges::fill(scores.subspan(visible), 0.0F);
    scores = scores.first(visible);
    const float largest = std::max(softmax.largest, kernels().largest(scores));
    if (largest > softmax.largest) {
      const float factor = std::exp((softmax.largest - largest) * weights_.mixer.scale);
      std::ranges::transform(output, output.begin(), [factor](float x) { return factor * x; });
      softmax = {.largest = largest, .total = factor * softmax.total};
    }
    softmax.total += kernels().exponentiate(scores, largest, weights_.mixer.scale);
  }

  // In FP8, a key's scale multiplies its score, and a value's its weight.
  void apply_scales(int row, int kv_head, Side side, Range tokens, FloatRows scores) const {
    if (!is_fp8()) {
      return;
    }
    std::array<float, kTileTokens> scales;
    for (int i = 0; i < tokens.count; i += kPageTokens) {
      const Bf16* page_scales = lines(row, tokens.first + i, kv_head, side).scales;
      std::transform(page_scales, page_scales + kPageTokens, &scales[i], to_float);
    }
    for (int i = 0; i < scores.count; ++i) {
      std::transform(scores[i], scores[i] + tokens.count, scales.begin(), scores[i], std::multiplies());
    }
  }

  void attend_tile(Chunk tile, Range heads, const Scratch& scratch) const {
    const int count = tile.rows * heads.count;
    const FloatRows queries{scratch.outputs, count, head_size_};
    const FloatRows outputs{queries[count], count, head_size_};
    const FloatRows scores{outputs[count], count, kTileTokens + kRowPadding};
    const auto query_of = [&](int i) {
      return query(tile.first_row + (i / heads.count), heads.first + (i % heads.count));
    };
    for (int i = 0; i < count; ++i) {
      kernels().pack(query_of(i), head_size_, queries[i]);
    }
    std::fill(outputs[0], outputs[count], 0.0F);
    std::array<RunningSoftmax, kTileQueries> softmax;

    const int first_position = batch_.positions[tile.first_row];
    const int context = first_position + tile.rows;
    const auto page_at = [&](int position, Side side) {
      return position < context ? lines(tile.first_row, position, heads.first / group_, side) : Lines{};
    };
    auto* widened = reinterpret_cast<Bf16*>(scratch.inputs);
    for (int first = 0; first < context; first += kTileTokens) {
      const int end = std::min(first + kTileTokens, context);
      const auto for_each_page = [&](Side side, Lines afterwards, const auto& multiply) {
        for (int at = first; at < end; at += kPageTokens) {
          const int tokens = std::min(kPageTokens, end - at);
          const Lines page = page_at(at, side);
          const Lines next = at + kPageTokens < end ? page_at(at + kPageTokens, side) : afterwards;
          const FloatRows part{scores.data + (at - first), count, scores.stride};
          if (is_fp8()) {
            kernels().widen_page({page.codes(), row_of(page.codes(), tokens, head_size_)},
                                 (next.data != nullptr ? next : page).codes(), widened);
            multiply({widened, tokens, head_size_, head_size_}, widened, part);
          } else {
            multiply({page.values(), tokens, head_size_, head_size_}, next.values(), part);
          }
        }
      };
      for_each_page(
          Side::kKeys, page_at(first, Side::kValues),
          [&](const Matrix& keys, const Bf16* next, FloatRows part) { kernels().dot(queries, keys, next, part); });
      apply_scales(tile.first_row, heads.first / group_, Side::kKeys, {first, end - first}, scores);
      for (int i = 0; i < count; ++i) {
        const int visible = std::clamp(first_position + (i / heads.count) + 1, first, end) - first;
        weigh(std::span(scores[i], end - first), visible, softmax[i], std::span(outputs[i], head_size_));
      }
      apply_scales(tile.first_row, heads.first / group_, Side::kValues, {first, end - first}, scores);
      for_each_page(
          Side::kValues, page_at(end, Side::kKeys),
          [&](const Matrix& values, const Bf16* next, FloatRows part) { kernels().axpy(part, values, next, outputs); });
    }
    for (int i = 0; i < count; ++i) {
      kernels().unsplit(outputs[i], head_size_, 1.0F / softmax[i].total, query_of(i));
    }
  }

  Rank& rank_;
  const AttentionWeights& weights_;
  const KvLayer& kv_;
  const Batch& batch_;
  int head_size_;
  int kv_heads_;
  int group_;  // query heads for each KV head
};

}  // namespace

Branch CpuOps::attention(const Bf16* inputs, const AttentionWeights& weights, const KvLayer& kv, const Batch& batch) {
  check(batch.rows <= rank_.workspace.max_rows, "a step has no more rows than the workspace was sized for");
  Attention attention(rank_, weights, kv, batch);
  attention.project_heads(inputs);
  attention.attend();
  Bf16* terms = rank_.workspace.terms;
  project(rank_, rank_.workspace.queries, batch.rows, weights.output, 32,
          [&](int row, int column, std::span<float> values) {
            add_bias(weights.output_bias, column, values);
            narrow(values, row_of(terms, row, weights.output.rows) + column);
          });
  return {.terms = terms};
}

}  // namespace moebius::cpu
