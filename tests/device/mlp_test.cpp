// The MLP of a dense layer, and a shared expert beside routed ones.
#include <algorithm>
#include <cmath>

#include "device/blocks.h"

namespace moebius {
namespace {

struct MlpShape {
  int hidden = 0;
  int intermediate = 0;
  bool scaled = false;
  int margin = 0;  // makes the down projection a strided view, as under TP
};

class TestMlp {
 public:
  TestMlp(Rig& rig, const MlpShape& shape, const Inputs& inputs) : hidden_(shape.hidden) {
    const float unit = 1.0F / std::sqrt(static_cast<float>(shape.hidden));
    const Tensor gate(11, shape.intermediate, shape.hidden, 2.0F * unit);
    const Tensor up(12, shape.intermediate, shape.hidden, unit);
    const Tensor down(13, shape.hidden, shape.intermediate, 1.0F / std::sqrt(static_cast<float>(shape.intermediate)));
    const Tensor scale(14, 1, shape.hidden, unit);
    weights_ = {gate.put(rig), up.put(rig), down.put(rig, shape.margin), shape.scaled ? scale.put(rig) : Matrix{}};

    const auto sigmoid = [](float x) { return 1.0F / (1.0F + std::exp(-x)); };
    for (int kind = 0; kind < inputs.kinds(); ++kind) {
      const auto x = inputs.of_kind(kind);
      const float factor = shape.scaled ? sigmoid(scale.apply(x)[0]) : 1.0F;
      Floats intermediate = gate.apply(x);
      std::ranges::transform(intermediate, up.apply(x), intermediate.begin(),
                             [&](float g, float u) { return g * sigmoid(g) * u * factor; });
      outputs_.push_back(down.apply(intermediate));
    }
  }

  [[nodiscard]] const MlpWeights& weights() const { return weights_; }

  // A row of NaN, whose kind is negative, gives NaN.
  [[nodiscard]] Floats apply(const Indices& kinds) const {
    Floats rows(kinds.size() * hidden_, to_float(kNan));
    for (std::size_t row = 0; row < kinds.size(); ++row) {
      if (kinds[row] >= 0) {
        std::ranges::copy(outputs_[kinds[row]], &rows[row * hidden_]);
      }
    }
    return rows;
  }

 private:
  int hidden_;
  MlpWeights weights_;
  std::vector<Floats> outputs_;  // for each kind of input
};

class OpsMlp : public DeviceTest {
 protected:
  static Dimensions dimensions_for(const MlpShape& shape) {
    Dimensions dimensions = small_dimensions();
    dimensions.hidden = shape.hidden;
    dimensions.tp_mlp_width = dimensions.ep_mlp_width = shape.intermediate;
    return dimensions;
  }

  static void run_dense(const MlpShape& shape) {
    Dimensions dimensions = dimensions_for(shape);
    dimensions.experts = dimensions.experts_per_token = dimensions.expert_width = 0;
    Rig rig = make_rig(dimensions);
    const double products = 3.0 * shape.intermediate * shape.hidden;
    const Inputs inputs(shape.hidden, products);
    const TestMlp mlp(rig, shape, inputs);
    rig.ops().mlp(mlp.weights().gate.data, 0, mlp.weights());
    for (const int rows : kRowCounts) {
      if (affordable(products * rows)) {
        Indices kinds = inputs.sample_kinds(rows, rows);
        if (rows > 1) {
          kinds[rows / 2] = -1;
        }
        const Branch branch = rig.ops().mlp(rig.put(inputs.bits(kinds)).on(), rows, mlp.weights());
        expect_rows(describe({{"rows", rows}, {"hidden", shape.hidden}, {"neurons", shape.intermediate}}),
                    mlp.apply(kinds), read_branch(rig, branch, rows), shape.hidden, kRoundedStages);
      }
    }
    rig.expect_guards_intact();
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsMlp);

// Gate and up together end in the middle of the widest tiles.
TEST_P(OpsMlp, Narrow) {
  run_dense({.hidden = 320, .intermediate = 64});
  run_dense({.hidden = 64, .intermediate = 192, .scaled = true, .margin = 64});
}

// A GPU cuts gate and up by depth, and the scale with them.
TEST_P(OpsMlp, Deep) { run_dense({.hidden = 2048, .intermediate = 64, .scaled = true}); }

TEST_P(OpsMlp, RealShapes) {
  run_dense({.hidden = on_cpu() ? 128 : 2048, .intermediate = 704, .scaled = true, .margin = 704});
  run_dense({.hidden = on_cpu() ? 64 : 4096, .intermediate = 14336});
}

TEST_P(OpsMlp, OutlastsTheExperts) {
  const MlpShape shape{.hidden = 192, .intermediate = 320, .scaled = true};
  const Dimensions dimensions = dimensions_for(shape);
  Rig rig = make_rig(dimensions);
  TestExperts experts(dimensions, dimensions.expert_width);
  const std::size_t spacing = experts.matrix_size() * dimensions.experts;
  const auto arrays = rig.reserve<Bf16>(3 * spacing);
  for (int expert = 0; expert < dimensions.experts; ++expert) {
    experts.write(expert, arrays, spacing, 0, expert);
  }
  const ExpertWeights weights = experts.view(arrays.on(), spacing, dimensions.experts);
  const TestMlp mlp(rig, shape, experts.inputs());
  const RoutedBuffers buffers(rig, kRowCounts.back());
  for (const int rows : kRowCounts) {
    const Choices choices = experts.choose(rows, rows % 2 == 0 ? Traffic::kSparse : Traffic::kUniform, rows);
    buffers.write(experts, choices);
    const Routed routed = buffers.on(0, rows);
    const Branch shared = rig.ops().mlp(routed.inputs, rows, mlp.weights());
    const Branch branch = rig.ops().experts(routed, weights).plus(shared, shape.hidden);
    Floats expected = experts.apply(choices);
    std::ranges::transform(expected, mlp.apply(choices.kinds), expected.begin(), std::plus());
    expect_rows(describe({{"rows", rows}}), expected, read_branch(rig, branch, rows), shape.hidden, kRoundedStages);
  }
  rig.expect_guards_intact();
}

}  // namespace
}  // namespace moebius
