// Experts and MLPs in every format, on one rank and behind a dispatch.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "device/quantized.h"
#include "device/scenes.h"

namespace moebius {
namespace {

// A rank's channels of an expert or an MLP.
struct Channels {
  int width = 0;
  int cut = 0;    // TP's slices start at multiples of this
  int first = 0;  // where this one does

  [[nodiscard]] std::string name() const {
    return describe({{"width", width}, {"cut", cut}, {"first channel", first}});
  }
};

// What only experts can have.
struct Extras {
  bool gate_up_bias = false;
  bool down_bias = false;
  float swiglu_limit = 0.0F;

  [[nodiscard]] float activate(float gate, float up) const {
    if (swiglu_limit == 0.0F) {
      return gate * logistic(gate) * up;
    }
    gate = std::min(gate, swiglu_limit);
    return (std::clamp(up, -swiglu_limit, swiglu_limit) + 1.0F) * gate * logistic(1.702F * gate);
  }
};

// Gate, up and down of some experts, or of an MLP.
class GatedBlock {
 public:
  // With `exact`, a run has at most one activation that is not zero, which loses nothing as FP8.
  GatedBlock(Rig& rig, const Format& gate_up, const Format& down, const Channels& channels, bool are_experts, int kinds,
             bool exact, const Extras& extras = {})
      : hidden_(rig.dimensions().hidden),
        count_(are_experts ? rig.dimensions().experts : 1),
        ranks_(rig.ranks()),
        width_(channels.width),
        inputs_(varied_inputs(hidden_, kinds, exact)),
        gate_(rig, gate_up, {.rows = width_, .columns = hidden_, .experts = count_, .lone_rows = exact}, 1),
        up_(rig, gate_up, {.rows = width_, .columns = hidden_, .experts = count_, .lone_rows = exact}, 2),
        down_(rig, down, {hidden_, width_, channels.cut, channels.first, are_experts, count_}, 3),
        // The inputs' rounding comes in through both gate and up.
        tolerance_(
            with_fp8_roundings(kRoundedStages, (2 * fp8_roundings(gate_up, exact)) + fp8_roundings(down, exact))),
        outputs_(count_) {
    const Tensor gate_up_bias(4, count_, 2 * width_, extras.gate_up_bias ? 0.5F : 0.0F);
    const Tensor down_bias(5, count_, hidden_, extras.down_bias ? 0.3F : 0.0F);
    gate_up_bias_ = extras.gate_up_bias ? gate_up_bias.put(rig, 16) : Matrix{};
    down_bias_ = extras.down_bias ? down_bias.put(rig, 8) : Matrix{};
    swiglu_limit_ = extras.swiglu_limit;
    for (int expert = 0; expert < count_; ++expert) {
      for (int kind = 0; kind < kinds; ++kind) {
        Floats activations = gate_.values(expert).apply(inputs_.of_kind(kind));
        const Floats up = up_.values(expert).apply(inputs_.of_kind(kind));
        const auto pairs = gate_up_bias.row(expert);
        for (int i = 0; i < width_; ++i) {
          activations[i] = extras.activate(activations[i] + pairs[2 * i], up[i] + pairs[(2 * i) + 1]);
        }
        add_scaled(1.0F, down_bias.row(expert), outputs_[expert].emplace_back(down_.values(expert).apply(activations)));
      }
    }
  }

  [[nodiscard]] const Inputs& inputs() const { return inputs_; }
  [[nodiscard]] Tolerance tolerance() const { return tolerance_; }
  [[nodiscard]] const std::vector<Floats>& outputs() const { return outputs_[0]; }
  [[nodiscard]] MlpWeights mlp() const { return {gate_.on(), up_.on(), down_.on()}; }
  [[nodiscard]] ExpertWeights experts(int rank = 0) const {
    return {.gate = gate_.on(rank),
            .up = up_.on(rank),
            .down = down_.on(rank),
            .count = count_ / ranks_,
            .width = width_,
            .gate_up_bias = gate_up_bias_.data,
            .gate_up_bias_stride = gate_up_bias_.stride,
            .down_bias = down_bias_.data,
            .down_bias_stride = down_bias_.stride,
            .swiglu_limit = swiglu_limit_};
  }

  [[nodiscard]] Floats apply(const Choices& choices) const {
    Floats sums(choices.kinds.size() * hidden_);
    for (std::size_t choice = 0; choice < choices.experts.size(); ++choice) {
      const std::size_t row = choice / (choices.experts.size() / choices.kinds.size());
      if (choices.experts[choice] >= 0) {
        const std::span sum(&sums[row * hidden_], hidden_);
        std::ranges::transform(
            sum, outputs_[choices.experts[choice]][choices.kinds[row]], sum.begin(),
            [weight = choices.weights[choice]](float old, float term) { return old + (weight * term); });
      }
    }
    return sums;
  }

 private:
  int hidden_;
  int count_;
  int ranks_;
  int width_;
  Inputs inputs_;
  TestMatrix gate_;
  TestMatrix up_;
  TestMatrix down_;
  Matrix gate_up_bias_;  // on rank 0 only
  Matrix down_bias_;
  float swiglu_limit_ = 0.0F;
  Tolerance tolerance_;
  std::vector<std::vector<Floats>> outputs_;  // [expert][kind]
};

// Neighbours make a pair of gate and up, and down.
constexpr std::array kMixedFormats{Format{}, kFp8InputFormats[0], kInt4Formats[5],
                                   Format{}, kFp4Formats[0],      kFp8InputFormats[1]};

Format down_format(std::span<const Format> formats, const Format& gate_up, bool mixed) {
  return mixed ? formats[(&gate_up - formats.data() + 1) % formats.size()] : gate_up;
}

class OpsQuantizedExperts : public QuantizedTest {
 protected:
  struct Sizes {
    int hidden = 0;
    int experts = 0;
    std::vector<Channels> channels;
  };

  // TP's slices with runs of 32, 64 and 128, the last run partial in some, and EP's whole experts of such slices.
  static std::vector<Sizes> all_sizes() {
    if (on_cpu()) {
      return {{192, 4, {{32, 32, 96}, {96, 96, 0}, {192, 192, 192}}}, {64, 2, {{768, 96}}}};
    }
    return {{192, 16, {{32, 32, 96}, {96, 96, 0}, {96, 96, 288}, {192, 192, 384}}},
            {576, 4, {{96, 96, 192}, {192, 192, 192}, {1536, 192}}},
            {1024, 3, {{768, 96}}}};
  }

  static void check_rows(Rig& rig, const GatedBlock& block, const RoutedBuffers& routed) {
    const auto counter = rig.reserve<std::uint32_t>(1);
    ExpertWeights weights = block.experts();
    weights.expert_counter = counter.on();
    std::uint32_t channels_read = 0;
    int turn = weights.width / kBand;
    for (const int rows : row_counts()) {
      const Traffic routing = std::array{Traffic::kUniform, Traffic::kSparse, Traffic::kSkewed}.at(++turn % 3);
      const Choices choices = choose_experts(rig.dimensions(), block.inputs(), rows, routing, rows);
      routed.write(block.inputs(), choices);
      expect_rows(describe({{"rows", rows}, {"routing", static_cast<int>(routing)}}), block.apply(choices),
                  read_branch(rig, rig.ops().experts(routed.on(0, rows), weights), rows), rig.dimensions().hidden,
                  block.tolerance());
      std::set<int> used(choices.experts.begin(), choices.experts.end());
      used.erase(-1);
      channels_read += used.size() * weights.width;
    }
    EXPECT_EQ(counter.read()[0], channels_read);
  }

  static void run(std::span<const Format> formats, bool mixed = false) {
    for (const Sizes& sizes : all_sizes()) {
      Dimensions dimensions = dimensions_for(formats, sizes.hidden);
      dimensions.experts = sizes.experts;
      dimensions.expert_width = sizes.channels.back().width;
      Rig rig = make_rig(dimensions);
      const RoutedBuffers routed(rig, row_counts().back());
      for (const Channels& channels : sizes.channels) {
        for_each_format(formats, [&](const Format& format, bool exact) {
          const Format down = down_format(formats, format, mixed);
          SCOPED_TRACE(describe({{"hidden", sizes.hidden}, {"experts", sizes.experts}}) + ", " + channels.name() +
                       ", down in " + name_of(down));
          check_rows(rig, GatedBlock(rig, format, down, channels, true, kinds(), exact), routed);
        });
      }
      rig.expect_guards_intact();
    }
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedExperts);

TEST_P(OpsQuantizedExperts, Fp8) { run(kFp8Formats); }
TEST_P(OpsQuantizedExperts, Fp8Inputs) { run(kFp8InputFormats); }
TEST_P(OpsQuantizedExperts, Fp4) { run(kFp4Formats); }
TEST_P(OpsQuantizedExperts, Int4) { run(kInt4Formats); }
TEST_P(OpsQuantizedExperts, Mixed) { run(kMixedFormats, true); }

class OpsExpertExtras : public OpsQuantizedExperts {
 protected:
  static constexpr Extras kAll{.gate_up_bias = true, .down_bias = true, .swiglu_limit = 1.25F};

  static void run(const Extras& extras, const Format& format = {}, int width = 96, int hidden = 128) {
    SCOPED_TRACE(name_of(format) + ", " + describe({{"width", width}, {"hidden", hidden}}));
    Dimensions dimensions = dimensions_for(std::array{format}, hidden);
    dimensions.experts = 4;
    dimensions.expert_width = width;
    Rig rig = make_rig(dimensions);
    check_rows(rig, GatedBlock(rig, format, format, {width, width}, true, kinds(), false, extras),
               RoutedBuffers(rig, row_counts().back()));
    rig.expect_guards_intact();
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsExpertExtras);

// As on TP's later ranks.
TEST_P(OpsExpertExtras, GateAndUpBiases) { run({.gate_up_bias = true}); }
TEST_P(OpsExpertExtras, DownBias) { run({.down_bias = true}); }
TEST_P(OpsExpertExtras, ClampedActivation) { run({.swiglu_limit = 1.25F}); }
TEST_P(OpsExpertExtras, Bf16) { run(kAll, {}, 40, 320); }
TEST_P(OpsExpertExtras, Mxfp4) { run(kAll, kFp4Formats[0], 96, 320); }
TEST_P(OpsExpertExtras, Int4) { run(kAll, kInt4Formats[0]); }
TEST_P(OpsExpertExtras, Fp8) { run(kAll, kFp8Formats[0], 128); }
TEST_P(OpsExpertExtras, Fp8Inputs) { run(kAll, kFp8InputFormats[0], 128); }
// Wide enough for a back end to cut the down projection into parts, which must get the bias once.
TEST_P(OpsExpertExtras, RealShapes) {
  for (const Format& format : {Format{}, kFp4Formats[0]}) {
    run(kAll, format, 2880, on_cpu() ? 64 : 2880);
    run(kAll, format, on_cpu() ? 32 : 384, 2880);
  }
}

class OpsQuantizedMlp : public QuantizedTest {
 protected:
  static void check_rows(Rig& rig, const GatedBlock& block, const TestMatrix* scale) {
    MlpWeights weights = block.mlp();
    std::vector<Floats> outputs = block.outputs();
    if (scale != nullptr) {
      weights.scale = scale->on();
      for (int kind = 0; kind < block.inputs().kinds(); ++kind) {
        const float factor = logistic(scale->values().apply(block.inputs().of_kind(kind))[0]);
        std::ranges::transform(outputs[kind], outputs[kind].begin(), [&](float x) { return factor * x; });
      }
    }
    for (const int rows : row_counts()) {
      Indices kinds = block.inputs().sample_kinds(rows, rows);
      if (rows > 2) {
        kinds[rows / 2] = -1;
      }
      const Branch branch = rig.ops().mlp(rig.put(block.inputs().bits(kinds)).on(), rows, weights);
      expect_rows(describe({{"rows", rows}}), rows_of_kinds(outputs, kinds), read_branch(rig, branch, rows),
                  rig.dimensions().hidden, block.tolerance());
    }
  }

  static void run(std::span<const Format> formats, bool mixed = false) {
    for (const auto& [hidden, channels] :
         {std::pair{192, Channels{192, 64, 64}}, {on_cpu() ? 64 : 1088, Channels{704}}}) {
      Dimensions dimensions = dimensions_for(formats, hidden);
      dimensions.tp_mlp_width = dimensions.ep_mlp_width = channels.width;
      Rig rig = make_rig(dimensions);
      for_each_format(formats, [&](const Format& format, bool exact) {
        const Format down = down_format(formats, format, mixed);
        SCOPED_TRACE(describe({{"hidden", hidden}}) + ", " + channels.name() + ", down in " + name_of(down));
        const GatedBlock block(rig, format, down, channels, false, kinds(), exact);
        if (channels.cut == 0) {
          check_rows(rig, block, nullptr);
          return;
        }
        for (const Format& scale_format : {Format{}, down}) {
          SCOPED_TRACE("scale in " + name_of(scale_format));
          const TestMatrix scale(rig, scale_format, {.rows = 1, .columns = hidden}, 4);
          check_rows(rig, block, &scale);
        }
      });
      rig.expect_guards_intact();
    }
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedMlp);

TEST_P(OpsQuantizedMlp, Fp8) { run(kFp8Formats); }
TEST_P(OpsQuantizedMlp, Fp8Inputs) { run(kFp8InputFormats); }
TEST_P(OpsQuantizedMlp, Fp4) { run(kFp4Formats); }
TEST_P(OpsQuantizedMlp, Int4) { run(kInt4Formats); }
TEST_P(OpsQuantizedMlp, Mixed) { run(kMixedFormats, true); }

class NarrowedRoundTrip final : public Scene {
 public:
  NarrowedRoundTrip(Rig& rig, const GatedBlock& block, const RowCounts& rows, Traffic routing)
      : rig_(rig),
        block_(block),
        rows_(rows),
        routing_(routing),
        routed_(rig, std::ranges::max(rows)),
        hidden_(rig, std::ranges::max(rows)),
        choices_(rig.ranks()) {}

  [[nodiscard]] std::string name() const override { return "round trip of " + describe_rows(rig_, rows_); }

  void prepare(std::uint64_t seed) override {
    hidden_.reset(seed);
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      choices_[rank] = choose_experts(rig_.dimensions(), block_.inputs(), rows_[rank], routing_, seed + rank);
      routed_.write(block_.inputs(), choices_[rank], rank);
    }
  }

  void queue(int rank) override {
    const ExpertWeights weights = block_.experts(rank);
    const Routed own =
        rig_.ops(rank).narrow_inputs(routed_.on(rank, rows_[rank]), weights, std::reduce(rows_.begin(), rows_.end()));
    const Branch branch = rig_.ops(rank).experts(rig_.exchange(rank).dispatch(own, rows_), weights);
    rig_.exchange(rank).combine_add_norm(hidden_.step(branch, rank, rows_[rank]), rows_);
  }

  void verify(int times) override {
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      hidden_.expect_added(block_.apply(choices_[rank]), times, rank, block_.tolerance());
    }
  }

 private:
  Rig& rig_;
  const GatedBlock& block_;
  RowCounts rows_;
  Traffic routing_;
  RoutedBuffers routed_;
  TestHidden hidden_;
  std::vector<Choices> choices_;
};

class ExchangeQuantized : public QuantizedTest {};
MOEBIUS_ON_EVERY_TRANSPORT(ExchangeQuantized);

// Steps that are large enough for FP8 activations lie between steps that are not.
TEST_P(ExchangeQuantized, Fp8InputsThroughDispatchExpertsAndCombine) {
  for (const int ranks : {2, 8}) {
    Dimensions dimensions = dimensions_for(kFp8InputFormats, ranks == 2 ? 320 : 128, ranks);
    dimensions.experts = 8;
    dimensions.expert_width = kBand * ranks;
    Rig rig = make_rig(dimensions);
    RowCounts uneven{};
    RowCounts even{};
    uneven[ranks - 1] = on_cpu() ? 40 : 1500;
    std::fill_n(even.begin(), ranks, (on_cpu() ? 24 : 1400) / ranks);
    for_each_format(std::span(kFp8InputFormats).subspan(ranks == 2 ? 0 : 1, 1), [&](const Format& format, bool exact) {
      const GatedBlock block(rig, format, format, {dimensions.expert_width, kBand}, true, kinds(), exact);
      play(rig, {std::make_shared<NarrowedRoundTrip>(rig, block, uneven, Traffic::kSparse),
                 std::make_shared<NarrowedRoundTrip>(rig, block, RowCounts{1, 2}, Traffic::kUniform),
                 std::make_shared<NarrowedRoundTrip>(rig, block, even, Traffic::kUniform)});
    });
  }
}

}  // namespace
}  // namespace moebius
