// The delta rule's kernel in each form that this processor can run. Ranks on different processors swap its matrices, so
// the forms take turns on one.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "backend/cpu/every_form.h"
#include "base/random.h"

namespace moebius::cpu {
namespace {

DeltaToken random_token(std::uint64_t seed) {
  DeltaToken token{.decay = 0.9F, .beta = 0.6F};
  for (int drawn = 0; auto* head : {&token.query, &token.key, &token.value}) {
    std::ranges::generate(*head, [&] { return 0.3F * (random_unit(mix_seed(seed, 0), drawn++) - 0.5F); });
  }
  return token;
}

TEST(DeltaKernel, EveryFormGoesOnFromAnothersMatrix) {
  std::vector<float> matrix(kDeltaHeadSize * kDeltaHeadSize);
  std::vector<std::array<double, kDeltaHeadSize>> columns(kDeltaHeadSize);
  std::uint64_t seed = 0;
  for (const Kernels& form : every_form()) {
    const std::array inputs{random_token(++seed), random_token(++seed), random_token(++seed)};
    std::array outputs = inputs;
    form.delta_rule(outputs, matrix.data());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const DeltaToken& token = inputs[i];
      for (int v = 0; v < kDeltaHeadSize; ++v) {
        double change = token.value[v];
        for (int k = 0; k < kDeltaHeadSize; ++k) {
          columns[v][k] *= token.decay;
          change -= columns[v][k] * token.key[k];
        }
        double output = 0.0;
        for (int k = 0; k < kDeltaHeadSize; ++k) {
          columns[v][k] += token.beta * change * token.key[k];
          output += columns[v][k] * token.query[k];
        }
        ASSERT_NEAR(outputs[i].value[v], output, 1e-6) << form.instruction_set << ", token " << i << ", channel " << v;
      }
    }
  }
}

}  // namespace
}  // namespace moebius::cpu
