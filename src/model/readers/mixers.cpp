#include "model/readers/mixers.h"

#include <cmath>
#include <format>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/error.h"
#include "base/limits.h"
#include "model/refusals.h"

namespace moebius {
namespace {

constexpr int kMaxIndexHeads = 64;
constexpr int kMaxIndexTokens = 1 << 14;

float usual_scale(int head_size) { return 1.0F / std::sqrt(static_cast<float>(head_size)); }

void require_grouped(const Mixer& mixer, std::string_view query_key, std::string_view kv_key) {
  if (mixer.query_heads % mixer.kv_heads != 0) {
    throw Error(std::format("config.json: {} is {}, but must be a multiple of {}, {}", query_key, mixer.query_heads,
                            kv_key, mixer.kv_heads));
  }
}

void require_head_sizes(const Mixer& mixer) {
  const int size = mixer.head_size;
  const bool is_square = mixer.value_size == size && (size == 64 || size == 128 || size == 256);
  if (!is_square && (size != 192 || mixer.value_size != 128)) {
    throw Error(
        std::format("config.json: the head size (head_dim) is {}{}, and only 64, 128 and 256 are supported, or 192 "
                    "with a v_head_dim of 128",
                    size, mixer.value_size == size ? "" : std::format(" with a v_head_dim of {}", mixer.value_size)));
  }
}

}  // namespace

Mixer read_attention(const Config& config, ModelSpec& model, const AttentionForm& form) {
  constexpr std::string_view kKvHeads = "num_key_value_heads";
  Mixer mixer{.query_heads = config.size("num_attention_heads", kMaxHeads),
              .kv_heads = form.kv_heads,
              .head_norms = form.norms != HeadNorms::kNone,
              .norms_span_heads = form.norms == HeadNorms::kAcrossHeads,
              .qkv_bias = form.qkv_bias,
              .output_bias = form.output_bias,
              .gated = form.gated,
              .sinks = form.sinks,
              .window = form.windowed ? config.size("sliding_window", kMaxWindow) : 0};
  check(!mixer.gated || !mixer.norms_span_heads, "no family has both gates and norms across heads");
  if (mixer.kv_heads == 0) {
    mixer.kv_heads = config.has(kKvHeads) ? config.size(kKvHeads, kMaxHeads) : mixer.query_heads;
  }
  require_grouped(mixer, "num_attention_heads", form.windowed ? "a window's num_key_value_heads" : kKvHeads);
  mixer.head_size = config.has("head_dim") ? config.size("head_dim", kMaxHidden) : model.hidden / mixer.query_heads;
  mixer.value_size = form.value_size > 0 ? form.value_size : mixer.head_size;
  require_head_sizes(mixer);
  mixer.scale = form.scale > 0.0F ? form.scale : usual_scale(mixer.head_size);
  read_rope(config, form.rope, mixer, model.max_positions);
  return mixer;
}

Mixer read_latent(const Config& config, ModelSpec& model) {
  constexpr int kUnit = 64;
  static_assert(kLatentSize == 512 && kLatentRopeSize == 64);
  config.require(R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "attention_bias": false})");
  Mixer mixer{.kind = Mixer::Kind::kLatent,
              .query_heads = config.size("num_attention_heads", kMaxHeads),
              .kv_heads = 1,
              .head_size = config.multiple("qk_nope_head_dim", kUnit, kMaxHeadSize) + kLatentRopeSize,
              .value_size = config.multiple("v_head_dim", kUnit, kMaxHeadSize),
              .rope = {.interleaved = !config.has("rope_interleave") || config.flag("rope_interleave")},
              .query_rank = config.has("q_lora_rank") ? config.multiple("q_lora_rank", kUnit, kMaxHidden) : 0};
  config.refuse_null("rope_interleave");
  mixer.scale = usual_scale(mixer.head_size);
  read_rope(config, {.size = kLatentRopeSize}, mixer, model.max_positions);
  return mixer;
}

Mixer read_sparse_latent(const Config& config, ModelSpec& model, bool interleaved_indexer) {
  static_assert(kIndexSize == 128);
  config.require(R"({"index_head_dim": 128, "rope_interleave": true})");
  config.refuse_unless("indexer_rope_interleave", interleaved_indexer, "that pairing, for this model_type,");
  config.refuse_null("q_lora_rank");
  require_each_layer(config, model, "layer_types", {"deepseek_sparse_attention", "indexed_attention"});
  Mixer mixer = read_latent(config, model);
  mixer.indexer = {.tokens = config.size("index_topk", kMaxIndexTokens),
                   .heads = config.size("index_n_heads", kMaxIndexHeads),
                   .interleaved = interleaved_indexer};
  return mixer;
}

Mixer read_delta(const Config& config) {
  static_assert(kDeltaHeadSize == 128 && kDeltaTaps == 4);
  config.require(R"({"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4})");
  if (config.has("output_gate_type") && config.at("output_gate_type") != "silu") {
    config.require(R"({"output_gate_type": "swish"})");
  }
  const Mixer mixer{.kind = Mixer::Kind::kDelta,
                    .query_heads = config.size("linear_num_value_heads", kMaxHeads),
                    .kv_heads = config.size("linear_num_key_heads", kMaxHeads),
                    .head_size = kDeltaHeadSize,
                    .value_size = kDeltaHeadSize,
                    .scale = usual_scale(kDeltaHeadSize)};
  require_grouped(mixer, "linear_num_value_heads", "linear_num_key_heads");
  return mixer;
}

void assign_mixers(ModelSpec& model, const std::vector<int>& chosen, const std::vector<Mixer>& mixers) {
  for (const int index : chosen) {
    model.add_layer_mixer(mixers.at(index));
  }
}

void require_each_layer(const Config& config, const ModelSpec& model, std::string_view key, Config::Words words) {
  if (config.has(key)) {  // an override may add layers too
    const int listed = static_cast<int>(std::min<std::size_t>(config.at(key).size(), model.layers));
    std::ignore = config.for_layers(key, listed, words);
  }
}

void refuse_switched_window(const Config& config, const ModelSpec& model) {
  if (can_be_outgrown(config, "sliding_window", model.max_positions)) {
    config.refuse_unless("use_sliding_window", false, "sliding-window attention");
  }
}

}  // namespace moebius
