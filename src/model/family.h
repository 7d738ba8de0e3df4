// What sets one family of models apart from another: how its config and its checkpoints spell things. Each file of
// families/ describes one, and includes only this.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/config.h"
#include "model/readers/feed_forward.h"
#include "model/readers/mixers.h"
#include "model/tensors.h"

namespace moebius {

// A tensor of a checkpoint, and the roles whose rows it holds.
struct Holder {
  // The roles take turns, with so many of their rows at a time.
  enum class Turn : std::uint8_t { kAllRows, kKeyHead, kRow };

  // After "model.layers.N.". With "{}" for its number it is one expert's, and otherwise it stacks all of them.
  std::string_view name;
  std::vector<Role> roles;
  Turn turn = Turn::kAllRows;
  bool transposed = false;
};

struct Family {
  std::string_view model_type;                  // its file's name
  std::vector<std::string_view> architectures;  // the classes that generate text
  // What the model_type of a text_config may be, where the language model comes with a vision tower.
  std::vector<std::string_view> text_types;
  bool has_own_code = false;  // its makers publish it with an auto_map, to code that computes what transformers does

  std::string_view defaults = "{}";  // what transformers assumes where config.json is silent
  // Keys that mean the same. Where a config has several, the earliest wins.
  std::vector<std::vector<std::string_view>> synonyms = {{"num_local_experts", "num_experts"}};
  // Gives the model its mixers and experts. It has the sizes that all families read alike.
  void (*read)(const Config& config, ModelSpec& model) = nullptr;

  // For the roles that do not have their usual names: every name in use, the published checkpoints' first.
  std::vector<Holder> names;
  std::vector<std::string_view> shared_experts = {"mlp.shared_experts."};

  // Where its checkpoints have their layer for multi-token prediction: after the last, or under "mtp.".
  enum class Mtp : std::uint8_t { kNone, kFurtherLayer, kOwnModule };
  Mtp mtp = Mtp::kNone;
  std::string_view mtp_final_norm = "shared_head.norm.weight";  // of a further layer
};

// Throws an Error that lists the families there are.
const Family& find_family(std::string_view model_type);

namespace families {
#define MOEBIUS_FAMILY(name) Family name();
#include "families.inc"
#undef MOEBIUS_FAMILY
}  // namespace families

}  // namespace moebius
