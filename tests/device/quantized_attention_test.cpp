// Attention's four projections in every format. attention_test.cpp covers what lies between them, so here each row
// just adds the last token to a page of its own.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "device/quantized.h"

namespace moebius {
namespace {

struct ProjectionShape {
  int hidden = 0;
  int head_size = 0;
  int kv_heads = 0;
  int group = 0;  // query heads for each KV head
  int ranks = 1;  // this one is the second, or the only one
  bool biases = false;
  bool norms_span_heads = false;

  [[nodiscard]] int rank() const { return ranks > 1 ? 1 : 0; }
  [[nodiscard]] int normed_ranks() const { return norms_span_heads ? ranks : 1; }
  [[nodiscard]] int kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] Mixer mixer(int of_ranks) const {
    return {.query_heads = of_ranks * kv_heads * group,
            .kv_heads = of_ranks * kv_heads,
            .head_size = head_size,
            .value_size = head_size,
            .rope = {.size = head_size},
            .scale = 1.0F / std::sqrt(static_cast<float>(head_size)),
            .norms_span_heads = norms_span_heads};
  }
  [[nodiscard]] int query_width() const { return group * kv_width(); }
};

using ProjectionFormats = std::array<Format, 4>;  // of queries, keys, values and the output

class ProjectedLayer {
 public:
  // With `exact`, values have one channel in each run where the shape allows, so that the output's inputs are exact
  // too.
  ProjectedLayer(Rig& rig, const ProjectionShape& shape, const ProjectionFormats& formats, const Inputs& inputs,
                 bool exact)
      : rig_(rig),
        shape_(shape),
        inputs_(inputs),
        lone_values_(exact && formats[2].fp8_inputs && shape.head_size == kLongestRun && !shape.biases),
        page_(Tensor(7, 2 * kPageTokens * shape.kv_heads, shape.head_size, lone_values_ ? 0.0F : 1.0F).bits()),
        frequencies_(shape.head_size / 2) {
    for (std::size_t i = 0; i < frequencies_.size(); ++i) {
      frequencies_[i] = 1.0F / static_cast<float>(i + 1);
    }
    weights_ = {.mixer = shape.mixer(1),
                .rope_frequencies = rig.put(frequencies_).on(),
                .first_query_head = shape.rank() * shape.kv_heads * shape.group,
                .first_kv_head = shape.rank() * shape.kv_heads};
    const auto project = [&](int index, int width, Matrix& matrix, const Bf16*& bias) {
      const TestMatrix weights(rig, formats.at(index),
                               {.rows = width, .columns = shape.hidden, .lone_rows = index == 2 && lone_values_},
                               index);
      matrix = weights.on();
      std::vector<Floats> products = inputs.project(weights.values());
      bias = add_bias(products);
      return products;
    };
    std::vector<Floats> queries =
        project(0, shape.normed_ranks() * shape.query_width(), weights_.query, weights_.query_bias);
    keys_ = project(1, shape.normed_ranks() * shape.kv_width(), weights_.key, weights_.key_bias);
    values_ = project(2, shape.kv_width(), weights_.value, weights_.value_bias);
    weights_.query_norm = norm_and_rotate(queries);
    weights_.key_norm = norm_and_rotate(keys_);

    const int width = shape.query_width();
    const TestMatrix output(
        rig, formats[3],
        {.rows = shape.hidden, .columns = width, .cut = shape.rank() * width, .first_column = shape.rank() * width}, 3);
    weights_.output = output.on();
    for (int kind = 0; kind < inputs.kinds(); ++kind) {
      outputs_.push_back(output.values().apply(attend(queries[kind], kind)));
    }
    weights_.output_bias = add_bias(outputs_);

    key_roundings_ = fp8_roundings(formats[1], exact);
    value_roundings_ = fp8_roundings(formats[2], exact);
    output_roundings_ =
        fp8_roundings(formats[0], exact) + key_roundings_ + value_roundings_ + fp8_roundings(formats[3], lone_values_);
  }

  // `pool` has a page for each row. Each row after the decode rows is a chunk.
  void check(int rows, int decode_rows, const Buffer<Bf16>& pool) const {
    Indices kinds = inputs_.sample_kinds(rows, rows);
    Indices positions(rows, kPosition);
    if (decode_rows > 2) {
      kinds[decode_rows / 2] = -1;
      positions[decode_rows / 2] = kPadding;
    }
    std::vector<Chunk> chunks;
    for (int row = decode_rows; row < rows; ++row) {
      chunks.push_back({row, 1});
    }
    Indices slots(rows);
    std::iota(slots.begin(), slots.end(), 0);
    std::vector<Bf16> pages;
    pages.reserve(rows * page_.size());
    for (int row = 0; row < rows; ++row) {
      pages.insert(pages.end(), page_.begin(), page_.end());
    }
    pool.write(pages);
    const std::int32_t* in_order = rig_.put(slots).on();
    const Branch branch = rig_.ops().attention(
        rig_.put(inputs_.bits(kinds)).on(), weights_,
        {.pages = reinterpret_cast<std::byte*>(pool.on()), .page_table = in_order, .pages_per_slot = 1},
        {.rows = rows,
         .decode_rows = decode_rows,
         .chunk_count = rows - decode_rows,
         .positions = rig_.put(positions).on(),
         .slots = in_order,
         .chunks = rig_.put(chunks).on()});
    const Floats actual = read_branch(rig_, branch, rows);
    pages = download(rig_.device(), pool.on(), pages.size());

    SCOPED_TRACE(describe({{"rows", rows}, {"decode rows", decode_rows}}));
    Comparison keys("keys",
                    with_fp8_roundings(shape_.norms_span_heads ? kRoundedStages : kRoundedTerms, key_roundings_));
    Comparison values("values", with_fp8_roundings(lone_values_ ? kRoundedStages : kRoundedTerms, value_roundings_));
    Comparison output("output", with_fp8_roundings(kRoundedStages, output_roundings_));
    const auto written = [&](int row, int side) {
      Floats heads;
      for (int head = 0; head < shape_.kv_heads; ++head) {
        std::ranges::transform(cached(row_of(pages, row, page_.size()), head, side, kPosition),
                               std::back_inserter(heads), to_float);
      }
      return heads;
    };
    for (int row = 0; row < rows; ++row) {
      if (kinds[row] >= 0) {
        keys.row(row, keys_[kinds[row]], written(row, 0));
        values.row(row, values_[kinds[row]], written(row, 1));
        output.row(row, outputs_[kinds[row]], row_of(actual, row, shape_.hidden));
      }
    }
  }

 private:
  static constexpr int kPosition = kPageTokens - 1;

  [[nodiscard]] std::span<const Bf16> cached(std::span<const Bf16> page, int head, int side, int position) const {
    return page.subspan(std::size_t{1} * ((((2 * head) + side) * kPageTokens) + position) * shape_.head_size,
                        shape_.head_size);
  }

  const Bf16* add_bias(std::vector<Floats>& rows) {
    if (!shape_.biases) {
      return nullptr;
    }
    const Tensor bias(++seed_, 1, static_cast<int>(rows[0].size()), 0.2F);
    for (Floats& row : rows) {
      std::ranges::transform(row, bias.row(0), row.begin(), std::plus());
    }
    return bias.put(rig_).data;
  }

  // Leaves the rank's own heads.
  Norm norm_and_rotate(std::vector<Floats>& rows) {
    std::optional<TestNorm> norm;
    if (shape_.norms_span_heads) {
      norm.emplace(rig_, static_cast<int>(rows[0].size()), ++seed_);
    }
    const std::size_t half = frequencies_.size();
    for (Floats& row : rows) {
      if (norm) {
        const Floats all = norm->apply(row);
        const auto own = row_of(all, shape_.rank(), all.size() / shape_.ranks);
        row.assign(own.begin(), own.end());
      }
      for (std::size_t head = 0; head < row.size(); head += 2 * half) {
        for (std::size_t i = 0; i < half; ++i) {
          const float angle = kPosition * frequencies_[i];
          const float x = row[head + i];
          const float y = row[head + half + i];
          row[head + i] = (x * std::cos(angle)) - (y * std::sin(angle));
          row[head + half + i] = (y * std::cos(angle)) + (x * std::sin(angle));
        }
      }
    }
    return norm ? norm->on() : Norm{};
  }

  [[nodiscard]] Floats attend(const Floats& queries, int kind) const {
    const int size = shape_.head_size;
    Floats heads;
    for (int head = 0; head < shape_.kv_heads * shape_.group; ++head) {
      const int kv_head = head / shape_.group;
      const auto token = [&](int side, int position) {
        const auto own = row_of(side == 0 ? keys_[kind] : values_[kind], kv_head, size);
        return position == kPosition ? Floats(own.begin(), own.end()) : widen(cached(page_, kv_head, side, position));
      };
      Floats sum(size);
      float total = 0.0F;
      for (int position = 0; position <= kPosition; ++position) {
        const Floats key = token(0, position);
        const float weight =
            std::exp(weights_.mixer.scale *
                     std::inner_product(key.begin(), key.end(), row_of(queries, head, size).begin(), 0.0F));
        std::ranges::transform(sum, token(1, position), sum.begin(),
                               [&](float x, float v) { return x + (weight * v); });
        total += weight;
      }
      std::ranges::transform(sum, std::back_inserter(heads), [&](float x) { return x / total; });
    }
    return heads;
  }

  Rig& rig_;
  ProjectionShape shape_;
  const Inputs& inputs_;
  bool lone_values_;
  std::vector<Bf16> page_;
  Floats frequencies_;
  std::uint64_t seed_ = 10;
  AttentionWeights weights_;
  std::vector<Floats> keys_;  // for each kind of input
  std::vector<Floats> values_;
  std::vector<Floats> outputs_;
  int key_roundings_ = 0;
  int value_roundings_ = 0;
  int output_roundings_ = 0;
};

class OpsQuantizedAttention : public QuantizedTest {
 protected:
  // With `mixed`, each projection has the format after the one before.
  static void run(std::span<const Format> formats, bool mixed = false) {
    // The first two have an output projection that starts inside a group of 128.
    for (const ProjectionShape& shape :
         {ProjectionShape{.hidden = 192, .head_size = 64, .kv_heads = 1, .group = 3, .ranks = 2, .biases = true},
          ProjectionShape{
              .hidden = 64, .head_size = 64, .kv_heads = 1, .group = 1, .ranks = 4, .norms_span_heads = true},
          on_cpu() ? ProjectionShape{128, 128, 1, 2} : ProjectionShape{1088, 128, 2, 6}}) {
      SCOPED_TRACE(describe({{"hidden", shape.hidden},
                             {"query width", shape.query_width()},
                             {"biases", shape.biases},
                             {"norms span heads", shape.norms_span_heads}}));
      Dimensions dimensions = dimensions_for(formats, shape.hidden);
      dimensions.mixers = {shape.mixer(shape.ranks)};
      Rig rig = make_rig(dimensions);
      const auto pool = rig.reserve<Bf16>(row_counts().back(), std::size_t{2} * kPageTokens * shape.kv_width());
      for_each_format(formats, [&](const Format& format, bool exact) {
        const auto after = [&](int steps) {
          return mixed ? formats[(&format - formats.data() + steps) % formats.size()] : format;
        };
        const Inputs inputs = varied_inputs(shape.hidden, kinds(), exact);
        const ProjectedLayer layer(rig, shape, {format, after(1), after(2), after(3)}, inputs, exact);
        for (const int rows : row_counts()) {
          layer.check(rows, rows, pool);
        }
        // Prefill attention may narrow its own outputs, if the decode rows leave it room.
        const int rows = row_counts().at(row_counts().size() - 2);
        for (const int decode_rows : {0, rows / 3, 2 * rows / 3}) {
          layer.check(rows, decode_rows, pool);
        }
      });
      rig.expect_guards_intact();
    }
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedAttention);

TEST_P(OpsQuantizedAttention, Fp8) { run(kFp8Formats); }
TEST_P(OpsQuantizedAttention, Fp8Inputs) { run(kFp8InputFormats); }
TEST_P(OpsQuantizedAttention, Fp4) { run(kFp4Formats); }
TEST_P(OpsQuantizedAttention, Int4) { run(kInt4Formats); }
TEST_P(OpsQuantizedAttention, Mixed) {
  run(std::array{kFp8InputFormats[0], Format{}, kInt4Formats[1], kInt4Formats[1], kFp4Formats[1]}, true);
}

}  // namespace
}  // namespace moebius
