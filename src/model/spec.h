// A model's shapes and architecture, whatever its family.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/number_format.h"
#include "base/numbers.h"

namespace moebius {

// Stretches RoPE over more positions than a model was first trained on, by making its slow frequencies `factor` times
// slower still. Pairs that turned fewer than `slow_turns` times in `original_positions` are slow, those that turned
// more than `fast_turns` times stay as they are, and the kinds differ in how they blend the ones between.
struct RopeScaling {
  enum class Kind : std::uint8_t { kLinear, kYarn, kLlama3 };  // the first slows every pair
  Kind kind = Kind::kLinear;
  double factor = 1.0;
  int original_positions = 0;
  double slow_turns = 0.0;
  double fast_turns = 0.0;
  bool whole_pairs = true;  // YaRN's blend starts and ends at a pair
};

// Whose conventions a checkpoint's quantized tensors follow.
struct Dialect {
  enum class Method : std::uint8_t { kNone, kFp8, kCompressedTensors, kModelOpt, kMxfp4, kAwq, kGptq, kGptqV2 };
  Method method = Method::kNone;
  bool zero_points = false;  // its INT4 is asymmetric
};

struct ModelSpec {
  std::string family;  // config.json's model_type

  int layers = 0;
  int stored_layers = 0;  // its checkpoint may hold this many: more if overrides cut some, or a drafter follows
  int hidden = 0;
  int vocabulary = 0;
  int max_positions = 0;

  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  bool head_norms = false;        // RMSNorm on queries and on keys
  bool norms_span_heads = false;  // each of those takes all heads as one vector
  bool qkv_bias = false;
  bool output_bias = false;
  double rope_base = 0.0;
  RopeScaling rope_scaling;

  int experts = 0;  // 0 in a dense model, as are the next two
  int experts_per_token = 0;
  int expert_width = 0;
  bool renormalize_routing = true;  // the chosen experts' weights sum to 1
  int shared_width = 0;             // of an expert that every token takes, scaled by a sigmoid gate; 0 for none
  std::vector<int> dense_layers;    // of a model with experts, rising
  int dense_width = 0;              // 0 if every layer has experts

  float norm_epsilon = 0.0F;
  bool tied_embeddings = false;
  float embedding_scale = 1.0F;
  float attention_scale = 1.0F;  // multiplies query-key products
  float branch_scale = 1.0F;     // multiplies what attention and experts add to the residual
  float logit_scale = 1.0F;

  std::vector<Format> formats;  // see format_of in model/tensors.h; empty if all weights are BF16
  Dialect dialect;

  std::vector<TokenId> end_tokens;  // of config.json; a ServedModel adds those of the model's other files

  [[nodiscard]] bool has_experts(int layer) const;
  [[nodiscard]] int expert_layers(Range among) const;
  // A layer's MLP takes every token: it is the shared expert, or all that a dense layer has. 0 if there is none.
  [[nodiscard]] int mlp_width(int layer) const { return has_experts(layer) ? shared_width : dense_width; }
};

struct ModelOptions {
  std::string hf_overrides;   // a JSON object merged over config.json, or empty
  std::string quantization;   // as --quantization gives it, or empty
  bool uses_weights = false;  // whose tensors then say which modules are quantized, and not the config's lists
};

// From the text of a config.json.
ModelSpec parse_model_spec(std::string_view config, std::string_view overrides = {});

// From a folder's config.json, and whichever other files say how its weights are quantized.
ModelSpec read_model_spec(const std::filesystem::path& folder, const ModelOptions& options = {});

// The angle that each pair of a head's dimensions turns by from one position to the next: head_size / 2 values.
std::vector<float> rope_frequencies(const ModelSpec& model);

}  // namespace moebius
