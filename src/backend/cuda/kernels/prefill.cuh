// What both prefill kernels share: a block's tile of queries, and how tiles move between global and shared memory.
//
// A tile's lines are (token, query head) pairs of one chunk and one KV head, so that the head's whole group shares each
// tile of keys and values.
#pragma once

#include "backend/cuda/kernels/flash.cuh"
#include "backend/cuda/kernels/fp8_cache.cuh"

namespace moebius::cuda {

inline constexpr int kQueryLines = 128;

// Chunks are known only on the device. Chunk c's tiles are numbered from lines before it / kQueryLines + c, which
// leaves at most one number unused for each and lets a block find its chunk by bisection.
inline int prefill_tiles(const Attention& attention) {
  const Batch& batch = attention.batch;
  const int lines = (batch.rows - batch.decode_rows) * (attention.query_heads / attention.kv_heads);
  return ((lines / kQueryLines) + batch.chunk_count) * attention.kv_heads;
}

template <int kHead>
class QueryTile {
  static constexpr int kVectors = kHead / 8;

 public:
  // The last tiles see the most keys, so they go first.
  __device__ QueryTile(const Attention& attention, int index, int tiles)
      : attention_(attention),
        group_(attention.query_heads / attention.kv_heads),
        kv_head_(index % attention.kv_heads) {
    const Batch& batch = attention.batch;
    const int number = (tiles - 1 - index) / attention.kv_heads;
    const auto first_number = [&](int chunk) {
      return ((batch.chunks[chunk].first_row - batch.decode_rows) * group_ / kQueryLines) + chunk;
    };
    int low = 0;
    for (int high = batch.chunk_count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_number(middle) <= number) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const Chunk chunk = batch.chunks[low];
    first_row_ = chunk.first_row;
    first_line_ = (number - first_number(low)) * kQueryLines;
    lines_ = min(kQueryLines, (chunk.rows * group_) - first_line_);
    first_position_ = batch.positions[first_row_];
    table_ = pages_of_row(attention, first_row_);
  }

  __device__ bool empty() const { return lines_ <= 0; }
  // Lines past the chunk's end repeat its last.
  __device__ int position(int line) const { return first_position_ + (packed(line) / group_); }
  __device__ int keys() const { return position(kQueryLines - 1) + 1; }
  __device__ int earlier_keys() const { return first_position_; }  // than the chunk's

  template <int kThreads>
  __device__ void fetch_queries(SharedAddress tile, int thread) const {
    for (int line = thread / kVectors; line < kQueryLines; line += kThreads / kVectors) {
      copy_async(tile + tile_offset<kQueryLines>(line, thread % kVectors),
                 projected_head<kHead>(attention_, row(line), head(line)) + (thread % kVectors * 8));
    }
  }

  // The pages of kKeys keys from `first_key` on.
  template <int kKeys>
  struct Pages {
    int first_key;
    int ids[kKeys / kPageTokens];
  };

  template <int kKeys>
  __device__ Pages<kKeys> look_up(int first_key) const {
    Pages<kKeys> pages{first_key};
    const int last = (keys() - 1) / kPageTokens;
#pragma unroll
    for (int i = 0; i < kKeys / kPageTokens; ++i) {
      pages.ids[i] = table_[min((first_key / kPageTokens) + i, last)];
    }
    return pages;
  }

  // Copies keys, or values, to the first kKeys rows of a tile. Slots past the last key are zeroed: they may hold NaN.
  template <int kThreads, int kTileRows, int kKeys>
  __device__ void fetch_cached(SharedAddress tile, const Pages<kKeys>& pages, bool values, int thread) const {
    constexpr int kLineStep = kThreads / kVectors;
    static_assert(kPageTokens % kLineStep == 0 && kLineStep % 8 == 0);
    const int line = thread / kVectors;
    const int remaining = keys() - pages.first_key - line;
    const SharedAddress target = tile + tile_offset<kTileRows>(line, thread % kVectors);
#pragma unroll
    for (int key = 0; key < kKeys; key += kLineStep) {
      const Bf16* source = cached_head<kHead>(attention_, pages.ids[key / kPageTokens], kv_head_) +
                           (((values ? kPageTokens : 0) + (key % kPageTokens)) * kHead) + (thread * 8);
      copy_async(target + (key * 128), source, key < remaining);
    }
  }

  // The same for keys of this chunk, from where rotate_and_cache left them for an FP8 cache.
  template <int kThreads, int kKeys>
  __device__ void fetch_projected(SharedAddress tile, int first_key, bool values, int thread) const {
    constexpr int kLineStep = kThreads / kVectors;
    static_assert(kLineStep % 8 == 0);
    const int line = thread / kVectors;
    const int remaining = keys() - first_key - line;
    const int head = attention_.query_heads + (values ? attention_.kv_heads : 0) + kv_head_;
    const int own_row = first_row_ + first_key + line - first_position_;
    const SharedAddress target = tile + tile_offset<kKeys>(line, thread % kVectors);
#pragma unroll
    for (int key = 0; key < kKeys; key += kLineStep) {
      copy_async(target + (key * 128), projected_head<kHead>(attention_, own_row + key, head) + (thread % kVectors * 8),
                 key < remaining);
    }
  }

  __device__ const std::byte* fp8_block(int page) const {
    return cached_block<kHead, KvFormat::kFp8>(attention_, page, kv_head_);
  }

  // Writes a warp's 16 lines, by way of the same lines of a tile like the queries'.
  __device__ void write(Flash<kHead>& flash, SharedAddress tile, int first_line) const {
    const int lane = lane_index();
    flash.finish();
    const float scales[2] = {__frcp_rn(flash.sums[0]), __frcp_rn(flash.sums[1])};
#pragma unroll
    for (int i = 0; i < kHead / 2; i += 2) {
      const int half = i / 2 % 2;
      shared_pointer<std::uint32_t>(tile +
                                    tile_offset<kQueryLines>(first_line + (lane / 4) + (half * 8), i / 4))[lane % 4] =
          pack_pair(flash.outputs[i] * scales[half], flash.outputs[i + 1] * scales[half]);
    }
    __syncwarp();
    for (int line = first_line + (lane / kVectors); line < min(first_line + 16, lines_); line += 32 / kVectors) {
      store_vector(row_of(attention_.outputs, (row(line) * attention_.query_heads) + head(line), kHead),
                   lane % kVectors, *shared_pointer<uint4>(tile + tile_offset<kQueryLines>(line, lane % kVectors)));
    }
  }

 private:
  __device__ int packed(int line) const { return first_line_ + min(line, lines_ - 1); }
  __device__ int row(int line) const { return first_row_ + (packed(line) / group_); }
  __device__ int head(int line) const { return (kv_head_ * group_) + (packed(line) % group_); }

  const Attention& attention_;
  int group_;
  int kv_head_;
  int first_row_;
  int first_line_;
  int lines_;
  int first_position_;
  const std::int32_t* table_;
};

// A warp's way from an FP8 cache to a tile: it copies the keys, or the values, of kKeys tokens to a buffer of its own,
// reads them from there, and widens them to BF16 with their scales. The products are then those of a BF16 cache.
template <int kHead, int kKeys>
class Widener {
  static constexpr int kVectors = kHead / 16;
  static constexpr int kOwnVectors = kVectors * kKeys / 32;
  static constexpr int kScales = kKeys * kHead;

 public:
  using Pages = QueryTile<kHead>::template Pages<kKeys>;
  static constexpr int kBytes = kScales + 128;

  __device__ Widener(const QueryTile<kHead>& tile, bool values, SharedAddress buffer)
      : tile_(tile), first_line_(values ? kPageTokens : 0), buffer_(buffer) {}

  __device__ void fetch(const Pages& pages) const {
    const int lane = lane_index();
    const SharedAddress target = buffer_ + code_offset<kHead>(lane / kVectors, lane % kVectors);
#pragma unroll
    for (int key = 0; key < kKeys; key += kPageTokens) {
      const std::byte* source = tile_.fp8_block(pages.ids[key / kPageTokens]) + (lane * 16);
      asm("" : "+l"(source));  // or each copy gets its own 64-bit sums
#pragma unroll
      for (int line = 0; line < kPageTokens; line += 32 / kVectors) {
        copy_async(code_step<kHead>(target, key + line, 0), source + ((first_line_ + line) * kHead));
      }
      if (lane < kPageTokens / 8) {
        copy_async(buffer_ + kScales + (key * 2) + (lane * 16), source + kv_scales_offset(kHead) + (first_line_ * 2));
      }
    }
  }

  // A lane's part of one line.
  struct Codes {
    uint4 vectors[kOwnVectors];
    float scale;
  };

  // Once the warp's copies have landed. The buffer is then free. Slots past the last key get a scale of zero.
  __device__ Codes read(int first_key) const {
    SharedAddress source = buffer_ + code_offset<kHead>(own_key(), first_vector());
    asm volatile("" : "+r"(source));  // or every step's address keeps a register for good
    Codes codes;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) {
      codes.vectors[i] = *shared_pointer<uint4>(code_step<kHead>(source, 0, i));
    }
    const Bf16 scale = shared_pointer<Bf16>(buffer_ + kScales)[own_key()];
    codes.scale = first_key + own_key() < tile_.keys() ? to_float(scale) : 0.0F;
    __syncwarp();
    return codes;
  }

  template <int kTileRows>
  __device__ static void widen(const Codes& codes, SharedAddress tile, int first_row) {
    constexpr float kLargestScale = 128.0F;  // whose factor is still finite
    const SharedAddress target = tile + tile_offset<kTileRows>(first_row + own_key(), 2 * first_vector());
    const auto vector_at = [&](int i) -> uint4& { return *shared_pointer<uint4>(tile_step<kTileRows>(target, 0, i)); };
    const __nv_bfloat162 factor = __float2bfloat162_rn(fminf(codes.scale, kLargestScale) * 0x1p120F);
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) {
      vector_at(2 * i) = widen(codes.vectors[i].x, codes.vectors[i].y, factor);
      vector_at((2 * i) + 1) = widen(codes.vectors[i].z, codes.vectors[i].w, factor);
    }
    if (!(codes.scale <= kLargestScale)) {
#pragma unroll 1
      for (int i = 0; i < 2 * kOwnVectors; ++i) {
        Floats scaled;
        scaled.add(Floats::of(vector_at(i)), codes.scale / kLargestScale);
        vector_at(i) = scaled.packed();
      }
    }
  }

 private:
  __device__ static int own_key() { return lane_index() % kKeys; }
  __device__ static int first_vector() { return lane_index() / kKeys * kOwnVectors; }

  // E4M3's bits, put in the same places of a BF16, stand for 2^-120 times as much. Its NaN stands for a number.
  __device__ static uint4 widen(std::uint32_t low, std::uint32_t high, __nv_bfloat162 factor) {
    const auto times_factor = [&](std::uint32_t spread) {
      const std::uint32_t bits = (spread << 4U) & 0x87F087F0U;
      const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), factor);
      return reinterpret_cast<const std::uint32_t&>(product);
    };
    return {times_factor(spread_bytes<0, 1>(low)), times_factor(spread_bytes<2, 3>(low)),
            times_factor(spread_bytes<0, 1>(high)), times_factor(spread_bytes<2, 3>(high))};
  }

  const QueryTile<kHead>& tile_;
  int first_line_;
  SharedAddress buffer_;
};

}  // namespace moebius::cuda
