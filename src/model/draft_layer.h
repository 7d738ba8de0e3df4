// A layer after a model's own, which guesses at the token after the next from the model's hidden state and the next
// token. It has pages, experts and formats as any layer does, and switches with the rest.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace moebius {

struct DraftLayer {
  enum class Kind : std::uint8_t {
    kNone,
    // A checkpoint's own multi-token prediction. The token's embedding and the model's last hidden state are each
    // normed, and projected together into the residual. The head is the model's.
    kMtp,
    // The residual starts as a projection of three of the model's. Attention takes its norm beside the embedding's.
    kEagle3,
  };
  static constexpr int kTaps = 3;

  Kind kind = Kind::kNone;
  std::string fault;  // why there is none, if one was asked for

  // What a checkpoint calls its tensors. See Role::kDraftInput and those after it.
  std::string layer_prefix;
  std::string input_name;
  std::string embedding_norm_name;
  std::string hidden_norm_name;
  std::string final_norm_name;

  // The rest is EAGLE-3's.
  std::string folder;             // whose tensors' names get kDrafterFolderPrefix
  std::array<int, kTaps> taps{};  // each is the residual after so many layers
  int mlp_width = 0;
  float norm_epsilon = 0.0F;
  bool norms_residual = false;  // the residual starts as its own norm
  std::vector<TokenId> tokens;  // that its head scores
};

inline constexpr const char* kDrafterFolderPrefix = "drafter.";

}  // namespace moebius
