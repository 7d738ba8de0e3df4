// What the three kinds of mixer take. In each, `mixer` counts only the rank's own heads, and query head h uses KV head
// h / (query heads / KV heads).
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cache_blocks.h"
#include "base/mixer.h"
#include "device/operands.h"

namespace moebius {

// One layer's pages, as [page][local KV head] blocks, or its states, as [state][local cached head] blocks. Whatever a
// request has not written may hold anything, NaN included.
struct KvLayer {
  std::byte* pages = nullptr;
  const std::int32_t* page_table = nullptr;  // [slot][pages_per_slot]
  int pages_per_slot = 0;
  KvFormat format = KvFormat::kBf16;   // always BF16 for states
  const Bf16* given_scales = nullptr;  // in FP8, [local KV head][K, V] for kv_scale, or null for zeros
};

struct AttentionWeights {
  Mixer mixer;
  Matrix query;   // [query_width][hidden]
  Matrix key;     // [key_width][hidden]
  Matrix value;   // [value_width][hidden]
  Matrix output;  // [hidden][output_width]
  Norm query_norm;
  Norm key_norm;
  const float* rope_frequencies = nullptr;  // [rope.size / 2]

  // One value for each row of the matrix. The first three come together or not at all.
  const Bf16* query_bias = nullptr;
  const Bf16* key_bias = nullptr;
  const Bf16* value_bias = nullptr;
  const Bf16* output_bias = nullptr;
  const float* sinks = nullptr;  // [query heads]

  // Where norms span heads, `query` and `key`, their biases and their norms have all of the model's heads, and the rank
  // goes on with its own, which start at these. Such a mixer is not gated.
  int first_query_head = 0;
  int first_kv_head = 0;
  const Join* join = nullptr;

  // What an FP8 cache takes off the keys' slow channels, and off those that RoPE leaves alone; see is_slow_channel. A
  // norm leaves no constant to take off, and a sink would notice.
  [[nodiscard]] constexpr const Bf16* key_offsets() const {
    return key_norm.weight == nullptr && sinks == nullptr ? key_bias : nullptr;
  }
};

// Token s scores sum over heads j of weights(x)[j] * relu(query[j] . key[s]), and the indexer.tokens best of those up
// to the row's own are chosen, ties to the earliest. RoPE turns the first kLatentRopeSize values of queries and keys.
struct IndexerWeights {
  Matrix query;   // [indexer.heads * kIndexSize][query_rank], applied to the normed output of query_down
  Matrix key;     // [kIndexSize][hidden]
  Norm key_norm;  // a LayerNorm, with key_bias
  const Bf16* key_bias = nullptr;
  Matrix weights;  // [indexer.heads][hidden]
};

// A head's query and key have `plain` = head_size - kLatentRopeSize values, and then the ones that turn.
struct LatentWeights {
  Mixer mixer;
  Matrix query_down;  // [query_rank][hidden], or empty
  Norm query_norm;
  Matrix query;        // [query_width][query_rank, or hidden]
  Matrix latent_down;  // [kLatentSize + kLatentRopeSize][hidden]: the latent, then the turning part of every head's key
  Norm latent_norm;
  Matrix latent_up;  // [query heads][plain rows for the key, value_size for the value][kLatentSize], always in BF16
  Matrix output;     // [hidden][output_width]
  const float* rope_frequencies = nullptr;

  IndexerWeights indexer;  // if indexer.heads is not 0
  // [rows][indexer.tokens], in a form of the back end's own. A layer with an indexer writes it, and later ones read it.
  std::int32_t* chosen_tokens = nullptr;
  const Join* join = nullptr;
};

// Queries, keys and values pass a causal convolution, whose last tap is on the row's own token, and SiLU. Queries and
// keys are then divided by sqrt(their sum of squares + 1e-6), and queries multiplied by the mixer's scale. For each
// value head, with a matrix S that starts at zero:
//
//   S *= exp(-exp(decay_rate) * softplus(decay(x) + decay_bias))
//   S += key * transpose(sigmoid(beta(x)) * (value - transpose(S) * key))
//   output = norm(transpose(S) * query) * silu(gate(x))
struct DeltaWeights {
  Mixer mixer;
  Matrix query;                      // [key_width][hidden]
  Matrix key;                        // as query
  Matrix value;                      // [output_width][hidden]
  Matrix gate;                       // as value
  const Bf16* query_taps = nullptr;  // [rows of the matrix][kDeltaTaps]
  const Bf16* key_taps = nullptr;
  const Bf16* value_taps = nullptr;

  // These four are too small to divide, so they have all of the model's heads, and the rank's start at `first_head`.
  Matrix beta;  // [heads][hidden]
  Matrix decay;
  const float* decay_rates = nullptr;
  const float* decay_biases = nullptr;
  int first_head = 0;

  Norm norm;      // [value_size]
  Matrix output;  // [hidden][output_width]

  // If the batch has drafts: where their inputs wait, in a form of the back end's own, until some are accepted.
  std::byte* draft_inputs = nullptr;
  const Join* join = nullptr;
};

}  // namespace moebius
