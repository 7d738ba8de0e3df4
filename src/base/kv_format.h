// How the KV cache holds keys and values. A block is one KV head of one page, and has all that is needed to read it:
//
//   BF16  keys [kPageTokens][head_size], then values [kPageTokens][value_size]
//   FP8   the same in E4M3, then the scales that multiply them, [K, V][kPageTokens] in BF16, then padding
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/limits.h"
#include "base/numbers.h"
#include "base/small_floats.h"

namespace moebius {

enum class KvFormat : std::uint8_t { kBf16, kFp8 };

inline constexpr int kKvBlockLines = 2 * kPageTokens;  // a line is one token's key, or its value

constexpr int kv_line_bytes(KvFormat format, int head_size) { return (format == KvFormat::kFp8 ? 1 : 2) * head_size; }

constexpr int kv_scales_offset(int head_size, int value_size) {
  return kPageTokens * kv_line_bytes(KvFormat::kFp8, head_size + value_size);
}
constexpr int kv_scales_offset(int head_size) { return kv_scales_offset(head_size, head_size); }

// A GPU reads blocks that start at multiples of 128 bytes 5% faster, which is worth FP8's padding.
constexpr int kv_block_bytes(KvFormat format, int head_size, int value_size) {
  const int scale_bytes = format == KvFormat::kFp8 ? kKvBlockLines * sizeof(Bf16) : 0;
  return round_up((kPageTokens * kv_line_bytes(format, head_size + value_size)) + scale_bytes, 128);
}
constexpr int kv_block_bytes(KvFormat format, int head_size) { return kv_block_bytes(format, head_size, head_size); }

// The scale of a line whose largest magnitude is `largest`. That one becomes E4M3's largest number, and so is kept as
// exactly as the scale is, which matters where one channel dwarfs the rest. A checkpoint's scale, `given`, is taken
// instead if it neither clips the line nor pushes much of it among the subnormal numbers, as the scale of 1 that some
// tools write does to small values. It is 0 if there is none. A line that is not finite has a scale that is not.
constexpr Bf16 kv_scale(float largest, float given) {
  constexpr float kLeast = 0x1p-60F;
  constexpr float kMostSlack = 64.0F;
  const float exact = largest * (1.0F / kLargestE4m3);
  const float needed = exact < kLeast ? kLeast : exact;
  return to_bf16(needed <= given && given <= kMostSlack * needed ? given : needed);
}

// A key bias can be a hundred times as large as the rest of a key, which E4M3's rounding would then drown. So an FP8
// cache holds keys less their bias, in the channels that RoPE turns so slowly that the bias stays much as it was.
// Softmax does not notice: all of a query's scores move by the same amount.
constexpr bool is_slow_channel(float rope_frequency) { return rope_frequency <= 1.0F / 4096; }

}  // namespace moebius
