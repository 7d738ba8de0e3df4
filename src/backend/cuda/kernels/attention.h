// Attention between its two projections: head norms, RoPE, the KV write, and the product over the paged cache.
#pragma once

#include <cstdint>

#include "backend/cuda/queue.h"
#include "backend/cuda_memory/scratch.h"
#include "device/mixer_operands.h"

namespace moebius::cuda {

struct Attention {
  Bf16* qkv = nullptr;      // [rows][query heads, key heads, value heads][head_size]
  Bf16* outputs = nullptr;  // [rows][query heads][head_size]
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  Norm query_norm;
  Norm key_norm;
  const float* rope_frequencies = nullptr;
  float scale_log2 = 1.0F;  // makes scores exponents of 2
  KvLayer kv;
  Batch batch;
  unsigned* counter = nullptr;        // as Gemm::counter
  const Bf16* key_offsets = nullptr;  // see AttentionWeights
};

// Calls run.operator()<head size, format>(), since kernels are compiled for each.
void specialize(const Attention& attention, const auto& run) {
  const auto with_head_size = [&]<int kHead>() {
    return attention.kv.format == KvFormat::kFp8 ? run.template operator()<kHead, KvFormat::kFp8>()
                                                 : run.template operator()<kHead, KvFormat::kBf16>();
  };
  return attention.head_size == 64 ? with_head_size.template operator()<64>()
                                   : with_head_size.template operator()<128>();
}

// Everything for the batch's decode rows. Must follow the QKV projection with at most finish_rows between.
void attend_decode(Queue& queue, const Attention& attention, const DecodePartials& partials);

// For the prefill rows: turns queries in place, and writes keys and values to the cache. In FP8 it also leaves
// those in place, as the cache now has them.
void rotate_and_cache(Queue& queue, const Attention& attention);

// The rest for the prefill rows, on any card or on Hopper.
void attend_prefill_mma(Queue& queue, const Attention& attention);
void attend_prefill_wgmma(Queue& queue, const Attention& attention);

inline void attend(Queue& queue, const Attention& attention, const DecodePartials& partials) {
  attend_decode(queue, attention, partials);
  rotate_and_cache(queue, attention);
  (queue.hopper() ? attend_prefill_wgmma : attend_prefill_mma)(queue, attention);
}

}  // namespace moebius::cuda
