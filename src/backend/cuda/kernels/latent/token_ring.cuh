// A block's way through a row's tokens in the absorbed form: a ring of copies from the cache to shared memory.
#pragma once

#include "backend/cuda/kernels/latent/tokens.cuh"

namespace moebius::cuda::latent {

inline constexpr int kStepTokens = 32;

// A step's tokens in BF16, as two tiles of kStepTokens rows. Rows past the last token are zeros.
struct TokenTiles {
  SharedAddress latents;
  SharedAddress rope_keys;
};

// Tokens are fetched one by one, so that chosen ones cost no more than a page's. Each warp fetches some of every step.
template <int kWarps, KvFormat kFormat>
class TokenRing {
  static constexpr bool kWidens = kFormat == KvFormat::kFp8;
  static constexpr int kOwnTokens = kStepTokens / kWarps;
  static constexpr int kLookupSteps = 16;  // whose places are looked up together
  static constexpr int kLineBytes = kv_line_bytes(kFormat, kLatentSize);

  // A stage has the turned keys, the latents as they are cached, and in FP8 a Scale for each.
  struct Scale {
    Bf16 pair[2];  // no copy is smaller
    int index;
  };
  static constexpr int kLatents = kStepTokens * kLatentRopeSize * 2;
  static constexpr int kScales = kLatents + (kStepTokens * kLineBytes);
  static constexpr int kStageBytes = kScales + (kWidens ? kStepTokens * sizeof(Scale) : 0);

  // Before the stages come the places, and in FP8 the widened latents.
  static constexpr int kWidened = kLookupSteps * kStepTokens * 4;
  static constexpr int kStages = kWidened + (kWidens ? kStepTokens * kLatentSize * 2 : 0);

 public:
  static constexpr int bytes(int stages) { return kStages + (stages * kStageBytes); }

  // The row sees `tokens` tokens: those in `chosen`, or if that is null its first. There are two or three stages.
  __device__ TokenRing(const Layer& layer, SharedAddress base, int stages, int row, const std::int32_t* chosen,
                       int tokens, Range steps)
      : layer_(layer),
        base_(base),
        stages_(stages),
        table_(table_of(layer, row)),
        chosen_(chosen),
        first_token_(steps.first * kStepTokens),
        end_token_(min(tokens, steps.end() * kStepTokens)) {
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) {
      fetch(stage, stage);
    }
  }

  // For each step in turn, counted from the first. The block synchronises, and is then done with the last one's tiles.
  __device__ TokenTiles next(int step) {
    stages_ == 2 ? await_copies<0>() : await_copies<1>();
    __syncthreads();
    fetch(step + stages_ - 1, (stage_ == 0 ? stages_ : stage_) - 1);
    const SharedAddress stage = address_of(stage_);
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
    if constexpr (kWidens) {
      widen(stage);
      __syncthreads();
    }
    return {kWidens ? base_ + kWidened : stage + kLatents, stage};
  }

 private:
  __device__ SharedAddress address_of(int stage) const { return base_ + kStages + (stage * kStageBytes); }

  __device__ void look_up(int first_token) const {
    constexpr int kOwn = kLookupSteps * kStepTokens / (kWarps * 32);
    const auto index = [](int i) { return static_cast<int>(threadIdx.x) + (i * kWarps * 32); };
    int places[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int token = min(first_token + index(i), end_token_ - 1);
      places[i] = place_of(table_, chosen_ != nullptr ? __ldcg(chosen_ + token) : token);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      shared_pointer<int>(base_)[index(i)] = places[i];
    }
    __syncthreads();
  }

  __device__ void fetch(int step, int stage) const {
    if (const int first_token = first_token_ + (step * kStepTokens); first_token < end_token_) {
      if (step % kLookupSteps == 0) {
        look_up(first_token);
      }
      copy(shared_pointer<int>(base_) + (step % kLookupSteps * kStepTokens), end_token_ - first_token,
           address_of(stage));
    }
    commit_copies();
  }

  __device__ void copy(const int* places, int count, SharedAddress stage) const {
    const int lane = lane_index();
    const int first = warp_index() * kOwnTokens;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int line = first + i;
      const CachedToken token(layer_, places[line]);
      if constexpr (kWidens) {
        copy_async(stage + kLatents + (line * kLineBytes) + (lane * 16), token.codes() + (lane * 16), line < count);
      } else {
        const SharedAddress target = stage + kLatents + tile_offset<kStepTokens>(line, lane);
        copy_async(target, token.latent() + (lane * 8), line < count);
        copy_async(tile_step<kStepTokens>(target, 0, 32), token.latent() + ((lane + 32) * 8), line < count);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; i += 32 / kRopeVectors) {
      const int line = first + i + (lane / kRopeVectors);
      const int place = places[line];
      const CachedToken token(layer_, place);
      copy_async(stage + tile_offset<kStepTokens>(line, lane % kRopeVectors),
                 token.rope_key() + (lane % kRopeVectors * 8), line < count);
      if (kWidens && lane % kRopeVectors == 0) {
        const SharedAddress scale = stage + kScales + (line * sizeof(Scale));
        copy_word_async(scale, token.scale() - (place & 1), line < count);
        shared_pointer<Scale>(scale)->index = place & 1;
      }
    }
  }

  __device__ void widen(SharedAddress stage) const {
    const int lane = lane_index();
    const int first = warp_index() * kOwnTokens;
    uint2 codes[kOwnTokens][2];
    Bf16 scales[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const uint2* line = shared_pointer<uint2>(stage + kLatents + ((first + i) * kLineBytes));
      const Scale& scale = shared_pointer<Scale>(stage + kScales)[first + i];
      codes[i][0] = line[lane];
      codes[i][1] = line[lane + 32];
      scales[i] = scale.pair[scale.index];
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const SharedAddress target = base_ + kWidened + tile_offset<kStepTokens>(first + i, lane);
      *shared_pointer<uint4>(target) = widen_latent(codes[i][0], scales[i]);
      *shared_pointer<uint4>(tile_step<kStepTokens>(target, 0, 32)) = widen_latent(codes[i][1], scales[i]);
    }
  }

  const Layer& layer_;
  SharedAddress base_;
  int stages_;
  int stage_ = 0;
  const std::int32_t* table_;
  const std::int32_t* chosen_;
  int first_token_;
  int end_token_;
};

}  // namespace moebius::cuda::latent
