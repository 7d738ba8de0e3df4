// How tokens reach shared memory for exact mode's attention. A token has two sides, which lie one after the other in a
// tile: a key and a value, or a latent and its turning key.
#pragma once

#include "backend/cuda/kernels/latent/tokens.cuh"

namespace moebius::cuda::exact {

// One side of a token.
struct Side {
  const std::byte* data;
  const Bf16* scale;  // if it is FP8
};

template <typename Source>
struct TileShape {
  static constexpr int kKeys = Source::kKeys;
  static constexpr int kStageBytes = (Source::slabs(0) + Source::slabs(1)) * kKeys * 128;
  static constexpr int kScoreBytes = Source::kDepthParts > 1 ? Source::kDepthParts * 16 * kKeys * 4 : 0;
  static constexpr int kBytes = (2 * kStageBytes) + kScoreBytes + kSharedSlack;
  static_assert(kBytes <= 99 * 1024, "the least that an Ampere card has");
};

// A thread's part in filling tiles: eight of every 64 numbers of a few tokens. FP8 lands where its BF16 will be, as
// eight codes, the word that has their scale, and that scale's place in the word.
template <typename Source, int kThreads>
class TileLoader {
  static constexpr int kKeys = Source::kKeys;
  static constexpr int kOwnTokens = kKeys / (kThreads / 8);

 public:
  __device__ TileLoader(const Source& source, Range keys) : source_(source), keys_(keys) { look_up(first_key()); }

  __device__ int first_key() const { return keys_.first / kKeys * kKeys; }

  // Asks L2 for the first tile, which is harmless even while it is being written.
  __device__ void prefetch() const {
    for_each_slab(first_key(), [&](SharedAddress, const Side& side, int slab, bool exists) {
      if (exists && threadIdx.x % 8 == 0) {
        prefetch_line(side.data + (slab * (side.scale != nullptr ? 64 : 128)));
      }
    });
  }

  // For one tile after another. Lines outside the keys become zeros.
  __device__ void fetch(int first_key, SharedAddress stage) {
    if (first_key < keys_.end()) {
      const int vector = threadIdx.x % 8;
      for_each_slab(first_key, [&](SharedAddress offset, const Side& side, int slab, bool exists) {
        if (side.scale == nullptr) {
          copy_async(stage + offset, side.data + (slab * 128) + (vector * 16), exists);
          return;
        }
        const int odd = reinterpret_cast<std::uintptr_t>(side.scale) / sizeof(Bf16) % 2;
        copy_half_async(stage + offset, side.data + (slab * 64) + (vector * 8), exists);
        copy_word_async(stage + offset + 8, side.scale - odd, exists);
        *shared_pointer<int>(stage + offset + 12) = odd * 16;
      });
      look_up(first_key + kKeys);
    }
    commit_copies();
  }

  // Once this thread's copies have landed.
  __device__ void widen(SharedAddress stage) const {
    if (source_.is_fp8()) {
#pragma unroll
      for (int i = 0; i < kOwnTokens * Source::kFp8Slabs; ++i) {
        uint4& vector = *shared_pointer<uint4>(stage + offset_of(i % kOwnTokens, i / kOwnTokens));
        const uint4 landed = vector;
        vector = latent::widen_latent({landed.x, landed.y}, {static_cast<std::uint16_t>(landed.z >> landed.w)});
      }
    }
  }

 private:
  __device__ static int own_line(int i) { return (i * (kThreads / 8)) + static_cast<int>(threadIdx.x / 8); }
  __device__ static SharedAddress offset_of(int i, int slab) {
    return tile_step<kKeys>(tile_offset<kKeys>(own_line(0), threadIdx.x % 8), i * (kThreads / 8), slab * 8);
  }
  __device__ int nearest(int key) const { return min(max(key, keys_.first), keys_.end() - 1); }

  __device__ void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      places_[i] = source_.place(nearest(first_key + own_line(i)));
    }
  }

  __device__ void for_each_slab(int first_key, auto visit) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int key = first_key + own_line(i);
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const Side side = source_.side(places_[i], nearest(key), index);
#pragma unroll
        for (int slab = 0; slab < Source::slabs(index); ++slab) {
          visit(offset_of(i, (index * Source::slabs(0)) + slab), side, slab, key == nearest(key));
        }
      }
    }
  }

  const Source& source_;
  Range keys_;
  int places_[kOwnTokens];  // of the next tile
};

}  // namespace moebius::cuda::exact
