// Where heads lie in the projections' output and in the cache, and their norm and rotation on the way.
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda {

// Heads count through the queries, then the keys, then the values.
template <int kHead>
__device__ Bf16* projected_head(const Attention& attention, int row, int head) {
  return row_of(attention.qkv, row, (attention.query_heads + (2 * attention.kv_heads)) * kHead) + (head * kHead);
}

__device__ inline const std::int32_t* pages_of_row(const Attention& attention, int row) {
  return row_of(attention.kv.page_table, attention.batch.slots[row], attention.kv.pages_per_slot);
}

template <int kHead, KvFormat kFormat>
__device__ std::byte* cached_block(const Attention& attention, int page, int kv_head) {
  return row_of(attention.kv.pages, (page * attention.kv_heads) + kv_head, kv_block_bytes(kFormat, kHead));
}

// In BF16, a page's keys for one head; its values follow.
template <int kHead>
__device__ Bf16* cached_head(const Attention& attention, int page, int kv_head) {
  return reinterpret_cast<Bf16*>(cached_block<kHead, KvFormat::kBf16>(attention, page, kv_head));
}

// Consecutive lanes hold a head, one vector each. Needs no input of the layer, so it can be built ahead of them.
template <int kHead>
class Rope {
 public:
  static constexpr int kLanes = kHead / 8;

  __device__ Rope(const Attention& attention, int position) : attention_(attention) {
    const Floats frequencies = Floats::load(attention.rope_frequencies, vector() % (kLanes / 2));
    if (attention.query_norm.weight != nullptr) {
      query_weights_ = load_vector(attention.query_norm.weight, vector());
    }
    if (attention.key_norm.weight != nullptr) {
      key_weights_ = load_vector(attention.key_norm.weight, vector());
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The fast sine is accurate only within a turn of zero, so take whole turns off, with 2 pi in two parts.
      const float angle = __fmul_rn(static_cast<float>(position), frequencies.at[i]);
      const float turns = rintf(angle * 0.15915494F);
      __sincosf(fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle)), &sines_.at[i], &cosines_.at[i]);
      sines_.at[i] *= vector() < kLanes / 2 ? -1.0F : 1.0F;
    }
  }

  __device__ static int vector() { return threadIdx.x % kLanes; }

  // Values pass unchanged. The whole warp must call these.
  __device__ uint4 apply(uint4 raw, int head) const {
    const Floats x = turn(raw, head);
    return turns(head) ? x.packed() : raw;
  }
  __device__ Floats apply_unrounded(uint4 raw, int head) const {
    const Floats x = turn(raw, head);
    return turns(head) ? x : Floats::of(raw);
  }

 private:
  __device__ bool turns(int head) const { return head < attention_.query_heads + attention_.kv_heads; }

  __device__ Floats turn(uint4 raw, int head) const {
    const bool is_query = head < attention_.query_heads;
    const Norm& norm = is_query ? attention_.query_norm : attention_.key_norm;
    Floats x = Floats::of(raw);
    const float squares = reduce_lanes<kLanes>(x.sum_of_squares(), Sum{});
    if (norm.weight != nullptr) {
      x = x.times(Floats::of(is_query ? query_weights_ : key_weights_), rsqrtf((squares / kHead) + norm.epsilon));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x.at[i] = (x.at[i] * cosines_.at[i]) + (__shfl_xor_sync(kAllLanes, x.at[i], kLanes / 2) * sines_.at[i]);
    }
    return x;
  }

  const Attention& attention_;
  Floats cosines_;
  Floats sines_;
  uint4 query_weights_{};
  uint4 key_weights_{};
};

// Where a key or value head of the token at `position` belongs in its page.
struct CacheLine {
  __device__ CacheLine(const Attention& attention, int position, int head)
      : is_value(head - attention.query_heads >= attention.kv_heads),
        kv_head(head - attention.query_heads - (is_value ? attention.kv_heads : 0)),
        index((is_value ? kPageTokens : 0) + (position % kPageTokens)) {}

  bool is_value;
  int kv_head;
  int index;  // in the block
};

template <int kHead>
__device__ Bf16* cache_slot(const Attention& attention, int page, int position, int head) {
  const CacheLine line(attention, position, head);
  return cached_head<kHead>(attention, page, line.kv_head) + (line.index * kHead);
}

}  // namespace moebius::cuda
