// What each mixer remembers, in blocks. A block is one head of one page or state, and all that a switch knows of.
#pragma once

#include "base/kv_format.h"
#include "base/mixer.h"

namespace moebius {

// A page of latent attention: its latents in either format, then in BF16 its turned keys, its indexer's keys if it has
// an indexer of its own, and in FP8 the scales that multiply the latents. Each array is [kPageTokens][its size].
struct LatentBlock {
  constexpr LatentBlock(KvFormat format, bool has_indexer)
      : rope_keys(kPageTokens * kv_line_bytes(format, kLatentSize)),
        index_keys(rope_keys + (kPageTokens * kLatentRopeSize * 2)),
        scales(index_keys + (has_indexer ? kPageTokens * kIndexSize * 2 : 0)),
        bytes(round_up(scales + (format == KvFormat::kFp8 ? kPageTokens * 2 : 0), 128)) {}

  int rope_keys;
  int index_keys;
  int scales;
  int bytes;
};

// A window's state is a ring of BF16 pages for each KV head, in which page i of a request lies at i % ring_pages. So a
// page behind the window makes room for the next.
constexpr int ring_pages(int window) { return ceil_div(window - 1, kPageTokens) + 1; }

// The delta rule's state for one value head is its matrix in FP32, and in BF16 the last inputs of the convolutions of
// its query, key and value. A back end orders both as it likes.
inline constexpr int kDeltaMatrixBytes = kDeltaHeadSize * kDeltaHeadSize * 4;
inline constexpr int kDeltaBlockBytes = kDeltaMatrixBytes + ((kDeltaTaps - 1) * 3 * kDeltaHeadSize * 2);

// How many blocks a page or state has.
constexpr int cached_heads(const Mixer& mixer) {
  return mixer.kind == Mixer::Kind::kDelta ? mixer.query_heads : mixer.kv_heads;
}

// States are small beside a long request's pages, so `format` applies only to pages.
constexpr int cache_block_bytes(const Mixer& mixer, KvFormat format) {
  if (mixer.kind == Mixer::Kind::kDelta) {
    return kDeltaBlockBytes;
  }
  if (mixer.kind == Mixer::Kind::kLatent) {
    return LatentBlock(format, mixer.indexer.heads > 0).bytes;
  }
  return mixer.window > 0
             ? ring_pages(mixer.window) * kv_block_bytes(KvFormat::kBf16, mixer.head_size, mixer.value_size)
             : kv_block_bytes(format, mixer.head_size, mixer.value_size);
}

}  // namespace moebius
