// The gated delta rule, against its recurrence taken one token at a time.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "device/test_mixer.h"

namespace moebius {
namespace {

struct DeltaCase {
  int value_heads = 2;
  int key_heads = 1;
  int first_head = 0;     // as many heads of the model follow the rank's
  float log_rate = 0.0F;  // added to each head's decay rate
  int hidden = 64;
  Format format;
  bool stacked = false;  // projections of one format are rows of one matrix, as a rank that holds all heads has them

  [[nodiscard]] int all_heads() const { return value_heads + (2 * first_head); }
  // At its scale, outputs and their norm's epsilon both count.
  [[nodiscard]] Mixer mixer(int heads) const {
    return {.kind = Mixer::Kind::kDelta,
            .query_heads = heads,
            .kv_heads = std::max(key_heads, heads * key_heads / value_heads),
            .head_size = 128,
            .value_size = 128,
            .scale = 3.0F};
  }
};

// Hands out matrices that have `all_rows` between them.
class ProjectionSource {
 public:
  ProjectionSource(Rig& rig, const DeltaCase& shape, const Format& format, int all_rows)
      : rig_(rig), format_(format), columns_(shape.hidden) {
    if (shape.stacked) {
      stack_.emplace(rig, format, all_rows, columns_, all_rows);
    }
  }

  TestProjection next(int rows, std::uint64_t seed) {
    if (!stack_) {
      return {rig_, format_, rows, columns_, seed};
    }
    Floats values;
    for (int row = 0; row < rows; ++row) {
      append(stack_->values.row(taken_ + row), values);
    }
    TestProjection part(rig_, Tensor(std::move(values), columns_));
    part.matrix = stack_->matrix;
    part.matrix.rows = rows;
    if (format_.is_quantized()) {
      part.matrix.packed = packed_from(part.matrix.packed, taken_, 0);
    } else {
      part.matrix.data += std::ptrdiff_t{1} * taken_ * part.matrix.stride;
    }
    taken_ += rows;
    return part;
  }

 private:
  Rig& rig_;
  Format format_;
  int columns_;
  std::optional<TestProjection> stack_;
  int taken_ = 0;
};

class TestDeltaRule final : public TestMixer {
 public:
  TestDeltaRule(Rig& rig, const Story& story, const DeltaCase& shape)
      : TestMixer(rig, story, shape.mixer(shape.value_heads), KvFormat::kBf16,
                  Tensor(1, static_cast<int>(story.tokens().size()), shape.hidden)),
        first_head_(shape.first_head),
        wide_(rig, shape, shape.format, 2 * (mixer_.key_width() + mixer_.output_width())),
        narrow_(rig, shape, {}, 2 * shape.all_heads()),
        query_(wide_, mixer_.key_width(), 2),
        key_(wide_, mixer_.key_width(), 4),
        value_(wide_, mixer_.output_width(), 6),
        gate_(wide_.next(mixer_.output_width(), 8)),
        beta_(narrow_.next(shape.all_heads(), 9)),
        decay_(narrow_.next(shape.all_heads(), 10)),
        output_(rig, shape.format, shape.hidden, mixer_.output_width(), 11, true),
        decay_biases_(widen(Tensor(12, 1, shape.all_heads(), 0.7F).bits())),
        norm_(rig, kSize, 13, 0.5F),
        heads_(story.tokens().size()) {
    for (int head = 0; head < shape.all_heads(); ++head) {  // they remember from a few tokens to hundreds
      decay_rates_.push_back(shape.log_rate + std::array{-5.0F, -1.5F, -3.0F}.at(head % 3));
    }
    weights_ = {.mixer = mixer_,
                .query = query_.projection.matrix,
                .key = key_.projection.matrix,
                .value = value_.projection.matrix,
                .gate = gate_.matrix,
                .query_taps = rig.put(query_.taps.bits()).on(),
                .key_taps = rig.put(key_.taps.bits()).on(),
                .value_taps = rig.put(value_.taps.bits()).on(),
                .beta = beta_.matrix,
                .decay = decay_.matrix,
                .decay_rates = rig.put(decay_rates_).on(),
                .decay_biases = rig.put(decay_biases_).on(),
                .first_head = shape.first_head,
                .norm = norm_.on(),
                .output = output_.matrix};
  }

  [[nodiscard]] std::size_t cancelling_tokens() const { return cancelling_.size(); }

 private:
  static constexpr int kSize = 128;

  struct Convolved {
    Convolved(ProjectionSource& source, int width, std::uint64_t seed)
        : projection(source.next(width, seed)), taps(seed + 1, width, 4, 0.7F) {}

    TestProjection projection;
    Tensor taps;
    std::map<int, Floats> projected;  // by token
  };

  Floats convolve(Convolved& part, int token) const {
    Floats sums(part.taps.rows());
    part.projected[token] = part.projection.values.apply(inputs_.of_kind(token));
    for (int tap = 3; tap >= 0 && token >= 0; --tap, token = story_.tokens()[token].previous) {
      const Floats& inputs = part.projected.at(token);
      for (int i = 0; i < std::ssize(sums); ++i) {
        sums[i] += part.taps.row(i)[tap] * inputs[i];
      }
    }
    std::ranges::transform(sums, sums.begin(), [](float x) { return x * logistic(x); });
    return sums;
  }

  static Floats with_length(float length, std::span<const float> head) {
    Floats scaled(head.size());
    add_scaled(length / std::sqrt(dot(head, head) + 1e-6F), head, scaled);
    return scaled;
  }

  Branch run(const Bf16* inputs, const KvLayer& kv, const Batch& batch) override {
    return rig_.ops().delta_rule(inputs, weights_, kv, batch);
  }

  void remember(int token, bool wrote_state) override {
    const int previous = story_.tokens()[token].previous;
    if (previous < 0) {
      matrices_.assign(std::size_t{1} * mixer_.query_heads * kSize * kSize, 0.0F);
    } else if (kept_.contains(previous)) {
      matrices_ = kept_.at(previous);
    }
    const Floats queries = convolve(query_, token);
    const Floats keys = convolve(key_, token);
    const Floats values = convolve(value_, token);
    const Floats betas = beta_.values.apply(inputs_.of_kind(token));
    const Floats decays = decay_.values.apply(inputs_.of_kind(token));
    float squares = 0.0F;
    for (int head = 0; head < mixer_.query_heads; ++head) {
      const int key_head = head / (mixer_.query_heads / mixer_.kv_heads);
      const int own = first_head_ + head;
      const Floats query = with_length(mixer_.scale, row_of(queries, key_head, kSize));
      const Floats key = with_length(1.0F, row_of(keys, key_head, kSize));
      const float decay =
          std::exp(-std::exp(decay_rates_[own]) * std::log1p(std::exp(decays[own] + decay_biases_[own])));
      Floats output(kSize);
      for (int i = 0; i < kSize; ++i) {
        const std::span column(&matrices_[((head * kSize) + i) * kSize], kSize);
        std::ranges::transform(column, column.begin(), [decay](float x) { return decay * x; });
        add_scaled(logistic(betas[own]) * (values[(head * kSize) + i] - dot(column, key)), key, column);
        output[i] = dot(column, query);
      }
      squares += dot(output, output);
      append(norm_.apply(output), heads_[token]);
    }
    // Rounding errors go by what a query in a random direction would read. A first token's query can be nearly at
    // right angles to its key, and then reads far less.
    if (squares < 0.25F * mixer_.scale * mixer_.scale * dot(matrices_, matrices_) / kSize) {
      cancelling_.insert(token);
    }
    if (wrote_state) {
      kept_[token] = matrices_;
    }
  }

  [[nodiscard]] std::optional<Floats> expected_output(int token) const override {
    if (cancelling_.contains(token)) {
      return std::nullopt;
    }
    Floats gated = gate_.values.apply(inputs_.of_kind(token));
    std::ranges::transform(gated, heads_[token], gated.begin(),
                           [](float gate, float x) { return x * gate * logistic(gate); });
    return output_.values.apply(gated);
  }

  int first_head_;
  ProjectionSource wide_;
  ProjectionSource narrow_;
  Convolved query_;
  Convolved key_;
  Convolved value_;
  TestProjection gate_;
  TestProjection beta_;
  TestProjection decay_;
  TestProjection output_;
  Floats decay_rates_;
  Floats decay_biases_;
  TestNorm norm_;
  DeltaWeights weights_;
  Floats matrices_;             // [head][value channel][key channel]
  std::map<int, Floats> kept_;  // by the token that wrote them
  std::vector<Floats> heads_;   // of each token, before the gate
  std::set<int> cancelling_;
};

class OpsDeltaRule : public DeviceTest {
 protected:
  static void run(const DeltaCase& shape, const Script& script = mixed_script()) {
    const Story story(script);
    Dimensions dimensions = story.dimensions(shape.hidden, {shape.mixer(shape.all_heads())});
    dimensions.fp8_inputs = shape.format.fp8_inputs;
    Rig rig = make_rig(dimensions);
    TestDeltaRule layer(rig, story, shape);
    layer.play(with_fp8_roundings(kRoundedManyStages, 5 * fp8_roundings(shape.format, false)));
    EXPECT_LE(layer.cancelling_tokens(), story.tokens().size() / 5);
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsDeltaRule);

TEST_P(OpsDeltaRule, Decode) { run({}, Script(8, {.decodes = {{0}, {}, {1}}})); }
TEST_P(OpsDeltaRule, Prefill) { run({}, {{.chunks = {{0, 3}, {1, 16}, {2, 64}, {3, 150}}}}); }
// Shorter than the convolution, so that a state keeps some of the inputs that it had.
TEST_P(OpsDeltaRule, ShortChunks) { run({}, Script(4, {.chunks = {{0, 1}, {1, 2}, {2, 3}}})); }
TEST_P(OpsDeltaRule, DecodePrefillAndPaddingTogether) { run({.value_heads = 4, .key_heads = 2}); }
TEST_P(OpsDeltaRule, Snapshots) { run({}, forking_script()); }
TEST_P(OpsDeltaRule, SomeOfTheHeads) {
  run({.value_heads = 3, .key_heads = 1, .first_head = 5}, prompts_then_decodes({70, 2}, 2));
  run({.value_heads = 5, .key_heads = 5, .first_head = 1}, prompts_then_decodes({20}, 1));
}
// Decays multiply to far less than FP32 can hold within a page, in all heads but the first.
TEST_P(OpsDeltaRule, FastDecay) { run({.value_heads = 3, .log_rate = 5.5F}, prompts_then_decodes({80}, 1)); }
// Nothing is forgotten, so errors have the whole prompt to add up in.
TEST_P(OpsDeltaRule, SlowDecay) {
  run({.log_rate = -12.0F}, Script(on_cpu() ? 2 : 8, {.chunks = {{0, on_cpu() ? 700 : 4000}}}));
}
// Few heads and long chunks, which a back end may cut up. They start inside a page, and overwrite what they read.
TEST_P(OpsDeltaRule, SnapshotsInLongChunks) {
  run({.value_heads = 1, .log_rate = -2.0F},
      {{.chunks = {{0, 15}, {1, 30}}},
       {.chunks = {{2, 5}, {.request = 0, .tokens = 900, .snapshots = true}, {1, 500}, {3, 33}}},
       {.decodes = {{0}, {1}, {2}, {3}},
        .chunks = {{.request = 4, .tokens = 4, .fork_of = 0, .fork_at = 16},
                   {.request = 5, .tokens = 4, .fork_of = 0, .fork_at = 464},
                   {.request = 6, .tokens = 800, .fork_of = 0, .fork_at = 912}}},
       {.decodes = {{6}, {.request = 7, .fork_of = 0, .fork_at = 912}}}});
}

TEST_P(OpsDeltaRule, QuantizedProjections) {
  for (const Format& format : {kFp8InputFormats[0], kFp8Formats[0], kInt4Formats[0], kFp4Formats[1]}) {
    SCOPED_TRACE(name_of(format));
    run({.hidden = 128, .format = format}, prompts_then_decodes({40, 3}, 1));
  }
}

TEST_P(OpsDeltaRule, StackedProjections) {
  for (const Format& format : {Format{}, kFp8InputFormats[0], kInt4Formats[0], kFp4Formats[1]}) {
    SCOPED_TRACE(name_of(format));
    run({.value_heads = 3, .first_head = 1, .hidden = 128, .format = format, .stacked = true},
        prompts_then_decodes({40}, 1));
  }
}

// Hopper's own GEMMs take only large products.
TEST_P(OpsDeltaRule, LargeQuantizedProjections) {
  for (const Format& format : {kFp8InputFormats[0], kInt4Formats[0]}) {
    for (const bool stacked : {false, true}) {
      SCOPED_TRACE(name_of(format) + (stacked ? ", stacked" : ""));
      run({.value_heads = on_cpu() ? 2 : 8,
           .key_heads = on_cpu() ? 1 : 4,
           .first_head = 12,
           .hidden = on_cpu() ? 128 : 1024,
           .format = format,
           .stacked = stacked},
          prompts_then_decodes({on_cpu() ? 20 : 700}, 1));
    }
  }
}

TEST_P(OpsDeltaRule, RealShapes) {
  run({.value_heads = 32, .key_heads = 16, .hidden = on_cpu() ? 64 : 2048},
      prompts_then_decodes({on_cpu() ? 70 : 1100, 17}, 2));
  run({}, prompts_then_decodes({on_cpu() ? 1000 : 9000}, 2));
  run({}, prompts_then_decodes(Indices(on_cpu() ? 40 : 300, 2), 2));
}

}  // namespace
}  // namespace moebius
