// What sets one family of models apart from another: how its config and its checkpoints spell things.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace moebius {

// One way to store a layer's experts. Names follow "model.layers.N.".
struct ExpertForm {
  // Fused: `gate` is [experts][2 * width][hidden], each expert's gate rows before its up rows, and `down` is
  // [experts][hidden][width]. Otherwise each name has "{}" for the expert's number.
  std::string_view gate;
  std::string_view up;  // empty when fused
  std::string_view down;

  [[nodiscard]] bool fused() const { return up.empty(); }
};

// A flag of config.json, or, without a key, the same for the whole family.
struct Setting {
  std::string_view key;
  bool fixed = false;
};

struct ExpertFamily {
  std::string_view width_key;                        // empty in a dense family
  std::string_view count_key = "num_local_experts";  // wins where a config has both spellings
  std::string_view shared_width_key;                 // empty without a shared expert
  Setting renormalize;                               // the chosen experts' weights sum to 1
  bool among_dense_layers = false;                   // as mlp_only_layers and decoder_sparse_step say

  // Every weight name in use, the published checkpoints' first.
  std::vector<std::string_view> routers;
  std::vector<ExpertForm> forms;
};

// RMSNorm on queries and on keys.
enum class HeadNorms : std::uint8_t { kNone, kEachHead, kAcrossHeads };

struct Family {
  std::string_view model_type;
  std::string_view architecture;  // transformers' class for generating text
  std::string_view defaults;      // a JSON object: what transformers assumes where config.json is silent
  HeadNorms head_norms = HeadNorms::kNone;
  Setting qkv_bias;
  Setting output_bias;
  bool has_window_switch = false;  // sliding_window counts only if use_sliding_window is true
  bool has_layer_types = false;    // its config always makes that list
  bool multipliers = false;        // on embeddings, attention scores, residual branches and logits
  ExpertFamily experts;
};

// Throws an Error that lists the families there are.
const Family& find_family(std::string_view model_type);

}  // namespace moebius
