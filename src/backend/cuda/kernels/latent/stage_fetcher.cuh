// How Hopper's absorbed attention brings tokens from the cache to shared memory, a stage at a time.
//
// Each of six warps fetches eight tokens. If they are half a page of BF16, the copy engine takes them.
// Otherwise the warp copies them one by one, with zeros after the last.
#pragma once

#include "backend/cuda/kernels/latent/stages.cuh"

namespace moebius::cuda::latent::wide {

struct TokenSource {
  CUtensorMap latents;
  CUtensorMap rope_keys;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Goes through a whole stretch, so that a unit's first tokens are on their way before the last unit is done.
template <KvFormat kFormat>
class StageFetcher {
  static constexpr bool kWidens = kFormat == KvFormat::kFp8;

 public:
  __device__ StageFetcher(const Problem& problem, const TokenSource& source, Walk<kStageOverhead> walk)
      : problem_(problem), source_(source), thread_(fresh_thread()) {
    note({walk});
    look_up();
  }

  __device__ bool has_more() const { return token_ < end_; }

  // The warp arrives at `filled` once, but in FP8 only in widen(). Returns which of a pair of scales the lane's token
  // has.
  __device__ int fetch(Stage stage) {
    thread_ = fresh_thread();
    const Barrier filled = stage.filled();
    const bool is_chosen = notes().chooser >= 0;
    const int count = end_ - token_ - (octet() * 8);
    int place = 0;
    if (octet() < kOctets) {
      if (!kWidens && count >= 8 && !is_chosen) {
        copy_half_page(stage.tokens(), filled);
      } else {
        place = is_chosen ? found_ : (found_ * kPageTokens) + (own_token() % kPageTokens);
        copy(stage.tokens(), place, count);
        if constexpr (!kWidens) {
          asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(filled.address)
                       : "memory");  // counts itself in
          arrive_as_warp(filled);
        } else if (lane() < 8) {
          copy_word_async(scale_address(stage.scales()), CachedToken(problem_.layer, place).scale() - (place & 1));
        }
      }
    }
    token_ += kStageTokens;
    look_up();
    return place & 1;
  }

  // For when the lane's copies have landed. Its codes lie where half of what it makes of them will.
  __device__ void widen(Stage stage, int which) {
    thread_ = fresh_thread();
    if (octet() >= kOctets) {
      return;
    }
    const Bf16 scale = lane() < 8 ? shared_pointer<Bf16>(scale_address(stage.scales()))[which] : Bf16{};
    const SharedAddress first = codes_address(stage.tokens());
    uint4 next = *shared_pointer<uint4>(first);
#pragma unroll
    for (int line = 0; line < 8; ++line) {
      const SharedAddress own = tile_step<8>(first, line, 0);
      const uint2 early{next.x, next.y};
      const uint2 late{next.z, next.w};
      if (line < 7) {
        next = *shared_pointer<uint4>(tile_step<8>(first, line + 1, 0));
      }
      const Bf16 factor{static_cast<std::uint16_t>(__shfl_sync(kAllLanes, scale.bits, line))};
      *shared_pointer<uint4>(own) = widen_latent(starts_late() ? late : early, factor);
      *shared_pointer<uint4>(own ^ 16U) = widen_latent(starts_late() ? early : late, factor);
    }
    arrive_as_warp(stage.filled());
  }

 private:
  __device__ int octet() const { return thread_ / 32; }
  __device__ int lane() const { return thread_ % 32; }
  // Which keeps eight neighbouring lanes in different banks.
  __device__ bool starts_late() const { return lane() / 4 % 2 == 1; }
  // In the warp's first line.
  __device__ SharedAddress codes_address(SharedAddress stage) const {
    return stage + (octet() * kOctetBytes) + tile_offset<8>(0, (2 * lane()) + (starts_late() ? 1 : 0));
  }
  __device__ SharedAddress scale_address(SharedAddress scales) const { return scales + (((octet() * 8) + lane()) * 4); }
  __device__ FetchNotes& notes() const { return shared_pointer<FetchNotes>(shared_base() + kNotes)[octet()]; }
  __device__ void note(const FetchNotes& now) const {
    __syncwarp();
    notes() = now;
    __syncwarp();
  }
  __device__ int own_token() const { return min(token_ + (octet() * 8) + (lane() % 8), end_ - 1); }
  __device__ void arrive_as_warp(Barrier barrier) const {
    __syncwarp();
    if (lane() == 0) {
      barrier.arrive();
    }
  }

  __device__ void look_up() {
    const Layer& layer = problem_.layer;
    if (!has_more()) {
      Walk<kStageOverhead> walk = notes().walk;
      const Piece piece = walk.next(StepCounter<kStageTokens>{problem_});
      if (piece.steps.count == 0) {
        note({walk});
        return;
      }
      const Range rows = problem_.rows_of(piece.unit);
      const int context = context_of(layer.batch, rows);
      const int tokens = problem_.tokens_seen(context);
      note({walk, layer.batch.slots[rows.first], tokens < context ? rows.first : -1});
      token_ = piece.steps.first * kStageTokens;
      end_ = min(tokens, piece.steps.end() * kStageTokens);
    }
    const std::int32_t* table = row_of(layer.kv.page_table, notes().slot, layer.kv.pages_per_slot);
    if (notes().chooser >= 0) {
      const std::int32_t* chosen = row_of(layer.chosen_tokens, notes().chooser, layer.mixer.indexer.tokens);
      found_ = place_of(table, __ldcg(chosen + own_token()));
    } else {
      prefetch_line(table + (min(token_ + (32 * kPageTokens), end_ - 1) / kPageTokens));
      found_ = table[own_token() / kPageTokens];
    }
  }

  __device__ void copy_half_page(SharedAddress stage, Barrier filled) const {
    const LatentBlock& block = problem_.layer.block;
    const int page = uniform(found_) * (block.bytes / 128);
    const int own = uniform(octet());
    const int line = own % 2 * 8;
    if (elect_one()) {
      const SharedAddress latents = stage + (own * kOctetBytes);
      const SharedAddress rope_keys = stage + kStageRopeKeys + (own * 8 * 128);
      const int first_latent = page + (line * kLatentSize / 64);
      const int first_key = page + (block.rope_keys / 128) + line;
      filled.arrive_expecting(8 * kAbsorbedSize * 2);
      copy_box(latents, &source_.latents, 0, 0, first_latent, filled);
      copy_box(rope_keys, &source_.rope_keys, 0, 0, first_key, filled);
    }
    __syncwarp();
  }

  __device__ void copy(SharedAddress stage, int place, int count) const {
    const auto token_of = [&](int line) { return CachedToken(problem_.layer, __shfl_sync(kAllLanes, place, line)); };
    const SharedAddress latents =
        kWidens ? codes_address(stage) : stage + (octet() * kOctetBytes) + tile_offset<8>(0, lane());
#pragma unroll 4
    for (int line = 0; line < 8; ++line) {
      const CachedToken token = token_of(line);
      if constexpr (kWidens) {
        copy_async(tile_step<8>(latents, line, 0), token.codes() + (lane() * 16), line < count);
      } else {
        copy_async(tile_step<8>(latents, line, 0), token.latent() + (lane() * 8), line < count);
        copy_async(tile_step<8>(latents, line, 32), token.latent() + ((lane() + 32) * 8), line < count);
      }
    }
#pragma unroll
    for (int first = 0; first < 8; first += 32 / kRopeVectors) {
      const int line = first + (lane() / kRopeVectors);
      copy_async(stage + kStageRopeKeys + tile_offset<kStageTokens>((octet() * 8) + line, lane() % kRopeVectors),
                 token_of(line).rope_key() + (lane() % kRopeVectors * 8), line < count);
    }
  }

  const Problem& problem_;
  const TokenSource& source_;
  int thread_;     // read anew at each fetch
  int token_ = 0;  // the next stage's first
  int end_ = 0;
  // The page of the lane's token in that stage, for which nothing waits until it is fetched. A chosen token's place.
  int found_ = 0;
};

#endif

}  // namespace moebius::cuda::latent::wide
