// A layer is a mixer, through which a token sees the ones before it, and then a feed-forward block.
#pragma once

#include <cstdint>

namespace moebius {

// Sizes that all published models share, and that kernels are compiled for.
inline constexpr int kLatentSize = 512;
inline constexpr int kLatentRopeSize = 64;
inline constexpr int kIndexSize = 128;
inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kDeltaTaps = 4;

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxWindow = 4096;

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

  bool operator==(const RopeScaling&) const = default;
};

struct RopeSettings {
  int size = 0;              // of the part of a head that turns, a multiple of 16: its start, or a latent head's end
  bool interleaved = false;  // value 2i turns with 2i + 1, and not i with i + size / 2; only in latent attention
  float gain = 1.0F;         // multiplies that part. Where it is the whole head, Mixer::scale has the gain instead.
  double base = 0.0;
  RopeScaling scaling;

  bool operator==(const RopeSettings&) const = default;
};

// Makes latent attention sparse: a row attends only to the tokens that score best.
struct Indexer {
  int tokens = 0;  // 0 if attention is dense
  int heads = 0;   // 0 in a layer that takes the last choice made before it
  bool interleaved = false;

  bool operator==(const Indexer&) const = default;
};

struct Mixer {
  enum class Kind : std::uint8_t {
    kAttention,  // heads of (64, 64), (128, 128), (192, 128) or (256, 256) values for keys and values
    kLatent,     // all heads share one "KV head", the latent, from which each makes its keys and values
    kDelta,      // the gated delta rule, whose value heads count here as query heads, and key heads as KV heads
  };
  Kind kind = Kind::kAttention;

  int query_heads = 0;  // each has an output, and as many of them share each KV head
  int kv_heads = 0;
  int head_size = 0;  // of queries and keys
  int value_size = 0;
  RopeSettings rope;
  float scale = 1.0F;  // multiplies query-key products

  // Of attention.
  bool head_norms = false;        // RMSNorm on queries and on keys
  bool norms_span_heads = false;  // each of those takes all heads as one vector
  bool qkv_bias = false;
  bool output_bias = false;
  bool gated = false;  // each query is followed by a gate, whose sigmoid multiplies the head's output
  bool sinks = false;  // each head has one more score, which joins the softmax unscaled and has no value
  int window = 0;      // how many tokens a row sees, its own among them; 0 for all
  float value_scale = 1.0F;

  // Of latent attention.
  int query_rank = 0;  // queries are made in two steps, through so many values; 0 for one step
  Indexer indexer;

  // If so, it keeps a state of fixed size for each request. Otherwise it keeps pages.
  [[nodiscard]] constexpr bool has_state() const { return kind == Kind::kDelta || window > 0; }
  [[nodiscard]] constexpr int query_width() const { return query_heads * head_size * (gated ? 2 : 1); }
  [[nodiscard]] constexpr int key_width() const { return kv_heads * head_size; }
  [[nodiscard]] constexpr int value_width() const { return kv_heads * value_size; }
  [[nodiscard]] constexpr int output_width() const { return query_heads * value_size; }

  bool operator==(const Mixer&) const = default;
};

}  // namespace moebius
