#include "runtime/dummy_weights.h"

#include <cmath>
#include <numbers>

#include "base/random.h"
#include "layout/placement.h"
#include "model/tensors.h"

namespace moebius {
namespace {

// Standard deviations that the weights are scaled to give.
constexpr float kScoreDeviation = 2.0F;  // of attention scores: some tokens stand out, but many count
constexpr float kLogitDeviation = 2.0F;
// What all blocks together add to a residual that starts at 1. If blocks outweigh the embedding, all tokens drift
// towards one state, and deep layers route them to the same few experts.
constexpr float kBranchesDeviation = 0.5F;
constexpr float kNormDeviation = 0.1F;
constexpr float kBiasDeviation = 0.1F;

struct Distribution {
  float mean = 0.0F;
  float deviation = 0.0F;
};

float root(int value) { return std::sqrt(static_cast<float>(value)); }

Distribution distribution_of(const ModelSpec& model, const Tensor& tensor) {
  const float unit = 1.0F / root(tensor.columns);  // turns inputs of size 1 into outputs of size 1
  const float gain = std::sqrt(kScoreDeviation / (model.attention_scale * root(model.head_size)));
  const float branch = kBranchesDeviation / (root(2 * model.layers) * model.branch_scale);
  switch (tensor_kind(tensor.role).purpose) {
    case Purpose::kEmbedding:
      return {.deviation = 1.0F / model.embedding_scale};
    case Purpose::kFinalNorm:  // of random sign, or a tied head would always predict the token it was given
      return {.deviation = kLogitDeviation * unit * model.embedding_scale / model.logit_scale};
    case Purpose::kNorm:
      return {.mean = 1.0F, .deviation = kNormDeviation};
    case Purpose::kHeadNorm:
      return {.mean = gain, .deviation = gain * kNormDeviation};
    case Purpose::kQueryOrKey:
      return {.deviation = gain * unit};
    case Purpose::kBranch:
      return {.deviation = branch * unit};
    case Purpose::kExpertBranch:
      return {.deviation = branch * root(model.experts_per_token) / root(model.expert_width)};
    case Purpose::kBias:
      return {.deviation = kBiasDeviation};
    case Purpose::kBranchBias:
      return {.deviation = branch * kBiasDeviation};
    case Purpose::kProjection:
      break;
  }
  return {.deviation = unit};
}

}  // namespace

void seed_weights(const RankContext& context, Layout layout, std::uint64_t seed) {
  const ModelSpec& model = context.deployment.model;
  for (const Tensor& tensor : list_tensors(model)) {
    const Placement placement = place_tensor(context.deployment, tensor, context.rank, layout);
    const Share& share = placement.share;
    const Distribution distribution = distribution_of(model, tensor);
    DummyFill fill{.rows = share.rows,
                   .columns = share.columns,
                   .seed = mix_seed(mix_seed(mix_seed(seed, static_cast<std::uint64_t>(tensor.role)), tensor.layer),
                                    tensor.expert),
                   .center = distribution.mean,
                   .spread = distribution.deviation * std::numbers::sqrt3_v<float>};
    if (share.rows.count == 0 || share.columns.count == 0) {
      continue;
    }
    if (tensor.format.is_quantized()) {
      fill.packed = placement.packed(context.at(0));
      context.device.ops().fill(fill);
      continue;
    }
    const int rows_at_once = placement.stride == share.columns.count ? share.rows.count : 1;  // padding stays zero
    for (int row = 0; row < share.rows.count; row += rows_at_once) {
      fill.data = context.at<Bf16>(placement.offsets[0]) + (std::ptrdiff_t{row} * placement.stride);
      fill.rows = {share.rows.first + row, rows_at_once};
      context.device.ops().fill(fill);
    }
  }
}

}  // namespace moebius
