// A model's weights, each described once, as a row of a table. Their names in checkpoints, each rank's share, their
// places in the arena and their dummy values all follow from the rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace moebius {

// A new one goes at the end, since dummy weights are seeded by these numbers.
enum class Role : std::uint8_t {
  kEmbedding,
  kHead,
  kFinalNorm,
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kOutput,
  kQueryNorm,
  kKeyNorm,
  kExpertNorm,  // before a layer's experts, or its MLP
  kRouter,
  kGate,
  kUp,
  kDown,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kOutputBias,
  kMlpGate,
  kMlpUp,
  kMlpDown,
  kMlpScale,  // the shared expert's gate
  kRouterBias,
  kChoiceBias,
  kGateUpBias,  // of all experts, with gate and up alternating
  kDownBias,
  kSinks,
  kQueryDown,  // from here on, the names are those of device/mixer_operands.h
  kQueryDownNorm,
  kQueryUp,
  kLatentDown,
  kLatentNorm,
  kLatentUp,
  kIndexQuery,
  kIndexKey,
  kIndexKeyNorm,
  kIndexKeyBias,
  kIndexWeights,
  kDeltaQuery,
  kDeltaKey,
  kDeltaValue,
  kDeltaGate,
  kQueryTaps,
  kKeyTaps,
  kValueTaps,
  kDeltaBeta,
  kDeltaDecay,
  kDecayRates,
  kDecayBiases,
  kDeltaNorm,
  kDeltaOutput,
  kDraftInput,  // these are of model/draft_layer.h
  kDraftEmbeddingNorm,
  kDraftHiddenNorm,
  kDraftFinalNorm,
  kDraftHead,
};
inline constexpr std::size_t kRoles = static_cast<std::size_t>(Role::kDraftHead) + 1;

// What a tensor's rows or columns count. That decides both their number and how the ranks divide them.
enum class Axis : std::uint8_t {
  kAbsent,  // one, which a checkpoint's shape leaves out: the tensor is a vector
  kOne,
  kHidden,
  kMixerInput,  // the same, but in EAGLE-3's layer twice
  kDraftInput,
  kVocabulary,
  kDraftTokens,  // never divided
  kQueries,      // these five are heads times their size
  kKeys,
  kValues,
  kAttended,  // the heads' outputs
  kExpanded,  // what each head makes of a latent
  kHeads,     // never divided
  kQueryNorm,
  kKeyNorm,
  kValueNorm,
  kTaps,
  kQueryRank,
  kLatent,
  kLatentAndKey,
  kIndexQueries,
  kIndexKey,
  kIndexHeads,
  kExperts,
  kExpertChannels,
  kGatesAndUps,  // twice those, and never divided
  kMlpChannels,  // see ModelSpec::mlp_width
};

// What has one such tensor.
enum class Scope : std::uint8_t { kModel, kLayer, kMlp, kExpert };

// What a tensor does, which is what its dummy values are scaled for.
enum class Purpose : std::uint8_t {
  kEmbedding,
  kFinalNorm,
  kNorm,
  kHeadNorm,
  kProjection,
  kQueryOrKey,
  kBranch,  // the projection that ends a block
  kExpertBranch,
  kBias,
  kBranchBias,
  kPlainNorm,  // without ModelSpec::norm_offset
  kTaps,
  kShift,  // added to a logit; these last two are kept in FP32, since their last bits decide choices or add up over
           // time
  kDecayRate,
};

struct TensorKind {
  Role role;
  Scope scope;
  std::string_view name;  // in a checkpoint, within its scope; empty where the family gives it
  Axis rows;
  Axis columns;
  Purpose purpose;
  bool (*exists)(const ModelSpec& model, int layer);
  bool adjoins = false;  // in the arena it follows the one before with no gap, so that one product can take both

  [[nodiscard]] bool ends_block() const { return purpose == Purpose::kBranch || purpose == Purpose::kExpertBranch; }
  // Whether it is multiplied by activations, and so may be quantized.
  [[nodiscard]] bool is_linear() const {
    return role == Role::kHead || purpose == Purpose::kProjection || purpose == Purpose::kQueryOrKey || ends_block();
  }
  // Whether its rows belong to the experts, and so lie in the order of their slots. A router's do not.
  [[nodiscard]] bool by_slots() const { return rows == Axis::kExperts && !is_linear(); }
  [[nodiscard]] bool is_fp32() const { return purpose == Purpose::kShift || purpose == Purpose::kDecayRate; }
};

// In the order that they have in the arena.
std::span<const TensorKind> tensor_kinds();
const TensorKind& tensor_kind(Role role);

// All of a layer's experts share a format for each role, and so do their gate and up. A tied head stays BF16.
Format format_of(const ModelSpec& model, Role role, int layer = 0);
void set_format(ModelSpec& model, Role role, int layer, const Format& format);

// A matrix as the arena has it, without padding. A norm's weight or a bias is one row.
struct Tensor {
  Role role = Role::kEmbedding;
  int layer = 0;
  int expert = 0;
  int rows = 0;
  int columns = 0;
  Format format;
  bool by_columns = false;  // whether a switch cuts it between columns, which must therefore be contiguous
  bool transposed = false;  // from its kind's shape, which is how BF16 lies by columns
};

Tensor describe_tensor(const ModelSpec& model, Role role, int layer = 0, int expert = 0);

std::vector<Tensor> list_tensors(const ModelSpec& model);

}  // namespace moebius
