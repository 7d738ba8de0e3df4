// However a step reaches the device, in spans or in halves, it computes what a plain one does.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "layout/spans.h"
#include "rig.h"
#include "support/backends.h"

namespace moebius {
namespace {

// Of unlike lengths, so that steps have from eight chunks down to one, and some ranks have none.
std::vector<std::vector<TokenId>> uneven_prompts() {
  std::mt19937 random(3);
  std::vector<std::vector<TokenId>> prompts;
  for (const int length : {41, 9, 20, 4, 18, 11, 6, 5}) {
    std::ranges::generate(prompts.emplace_back(length), [&] { return static_cast<TokenId>(random() % 300); });
  }
  return prompts;
}

ModelSpec model_with_mlps() {
  ModelSpec model = tiny_model();
  model.layers = 9;
  model.shared_gate = true;
  model.shared_width = 100;
  model.dense_layers = {1};
  model.dense_width = 330;
  return model;
}

ModelSpec dense_latent_model() {
  ModelSpec model = sparse_model();
  model.layers = 2;
  model.mixers.resize(1);
  model.mixers[0].indexer = {};
  model.layer_mixers = {0, 0};
  return model;
}

class RuntimeLaunch : public BackendTest {
 protected:
  // Rounding makes about a quarter of this.
  static constexpr double kMostGap = 0.03;

  static Transcript plain(const RigOptions& options) {
    return Rig(make_backend({.ranks = 1}), {.model = options.model, .kv_format = options.kv_format})
        .logits_row(uneven_prompts());
  }
};
MOEBIUS_ON_EVERY_BACKEND(RuntimeLaunch);

TEST_P(RuntimeLaunch, SpansRunPromptsOfEveryMixerAtAnyBoundary) {
  constexpr int kRanks = 4;
  constexpr int kPromptSteps = 5;
  for (RigOptions options : std::vector<RigOptions>{{.model = model_with_mlps()},
                                                    {.model = delta_model()},
                                                    {.model = sparse_model()},
                                                    {.model = dense_latent_model()},
                                                    {.model = window_model()},
                                                    {.kv_format = KvFormat::kFp8}}) {
    const Transcript expected = plain(options);
    const int layers = options.model.layers;
    options.graphs = true;
    Rig rig(make_backend({.ranks = kRanks}), options);
    for (const int tp_layers : {layers, std::min(kSpanLayers, layers - 1), 1, 0}) {
      SCOPED_TRACE(testing::Message() << "heads of " << options.model.mixers[0].head_size << ", " << tp_layers << " of "
                                      << layers << " layers in TP");
      rig.switch_to(tp_layers);
      rig.probes().graph_launches = 0;
      EXPECT_LT(mean_difference(rig.logits_row(expected.tokens), expected), kMostGap);
      const int cut_spans = tp_layers < layers && tp_layers % kSpanLayers != 0 ? 1 : 0;
      EXPECT_EQ(rig.probes().graph_launches, kRanks * kPromptSteps * (ceil_div(layers, kSpanLayers) - cut_spans));
    }
  }
}

TEST_P(RuntimeLaunch, SpansDecodeInMidSwitch) {
  const RigOptions options{.model = model_with_mlps(), .graphs = true};
  const Transcript sampled = [&] {
    Rig rig(make_backend({.ranks = 2}), options);
    rig.switch_to(5);
    Transcript transcript = rig.generate(12);
    EXPECT_EQ(rig.probes().graph_launches, 2 * 12 * 2);
    return transcript;
  }();
  EXPECT_LT(
      mean_difference(sampled, Rig(make_backend({.ranks = 1}), {.model = options.model}).logits_row(sampled.tokens)),
      kMostGap);
}

TEST_P(RuntimeLaunch, HalvesAgreeWithWholeStepsAtAnyBoundary) {
  const RigOptions options{.model = model_with_mlps()};
  const Transcript expected = plain(options);
  for (const int ranks : {2, 8}) {
    Rig rig(make_backend({.ranks = ranks, .overlap_tokens = 1, .exchange_blocks = 3}), options);
    for (const int tp_layers : {9, 4, 0}) {
      rig.switch_to(tp_layers);
      rig.probes().overlaps = 0;
      EXPECT_LT(mean_difference(rig.logits_row(expected.tokens), expected), kMostGap)
          << ranks << " ranks, " << tp_layers;
      EXPECT_EQ(rig.probes().overlaps, ranks * 5 * 2 * (tp_layers > 1 ? 9 : 8));
    }
  }
}

}  // namespace
}  // namespace moebius
