// Reads the keys that describe mixers, for the families to put together. Each refuses sizes that no kernel has.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/config.h"
#include "model/readers/rope.h"
#include "model/spec.h"

namespace moebius {

// RMSNorm on queries and on keys.
enum class HeadNorms : std::uint8_t { kNone, kEachHead, kAcrossHeads };

// What the usual keys do not say. A zero leaves it to them.
struct AttentionForm {
  HeadNorms norms = HeadNorms::kNone;
  bool qkv_bias = false;
  bool output_bias = false;
  bool gated = false;
  bool sinks = false;
  bool windowed = false;  // by sliding_window
  int kv_heads = 0;
  int value_size = 0;
  float scale = 0.0F;
  RopeForm rope;
};

// These two may raise the model's positions; see read_rope.
Mixer read_attention(const Config& config, ModelSpec& model, const AttentionForm& form = {});
Mixer read_latent(const Config& config, ModelSpec& model);

// Latent attention with an indexer, whose RoPE may pair values in another way than the heads'.
Mixer read_sparse_latent(const Config& config, ModelSpec& model, bool interleaved_indexer);

Mixer read_delta(const Config& config);

// Gives each layer the mixer that its item of `chosen` counts to.
void assign_mixers(ModelSpec& model, const std::vector<int>& chosen, const std::vector<Mixer>& mixers);

// As Config::for_layers. Without the key, `otherwise` is called with each layer.
std::vector<int> read_layer_list(const Config& config, const ModelSpec& model, std::string_view key,
                                 Config::Words words, const auto& otherwise) {
  if (config.has(key)) {
    return config.for_layers(key, model.layers, words);
  }
  std::vector<int> chosen(model.layers);
  for (int layer = 0; layer < model.layers; ++layer) {
    chosen[layer] = static_cast<int>(otherwise(layer));
  }
  return chosen;
}

// Gives each layer `form`, with a window or without, as layer_types says or else as `is_windowed` does of its number.
void read_windowed_layers(const Config& config, ModelSpec& model, AttentionForm form, const auto& is_windowed) {
  config.ignore("sliding_window");  // if no layer has one
  for (const int kind :
       read_layer_list(config, model, "layer_types", {"full_attention", "sliding_attention"}, is_windowed)) {
    form.windowed = kind == 1;
    model.add_layer_mixer(read_attention(config, model, form));
  }
}

// For a family whose config lists its layers though they are all alike.
void require_each_layer(const Config& config, const ModelSpec& model, std::string_view key, Config::Words words);

// Qwen's sliding_window counts only if use_sliding_window is true. Call it once the model has its positions.
void refuse_switched_window(const Config& config, const ModelSpec& model);

}  // namespace moebius
