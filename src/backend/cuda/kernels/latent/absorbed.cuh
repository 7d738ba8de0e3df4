// Attention of up to kBands * 16 absorbed queries, or lines, to the same latents, by a whole block.
//
// A line's query and output are too long for one warp's registers. So a few warps share each band of 16 lines and
// divide the channels of its scores. Those are added and softened in shared memory. Then each warp weighs some channels
// of the latents for all lines.
#pragma once

#include "backend/cuda/kernels/latent/token_ring.cuh"

namespace moebius::cuda::latent {

template <int kBands>
class BlockAttention {
 public:
  static constexpr int kLines = kBands * 16;
  static constexpr int kWarps = kBands == 1 ? 4 : 8;

 private:
  static constexpr int kParts = kWarps / kBands;  // of a score
  static constexpr int kLatentSteps = kLatentSize / 16 / kParts;
  static constexpr int kRopeSteps = kLatentRopeSize / 16 / kParts;
  static constexpr int kChannels = kLatentSize / kWarps;  // of a warp's outputs
  static constexpr int kRounds = kLines / (kWarps * 4);   // of the softmax, in which eight threads take a line
  // Weights may grow to 2 to this power before the outputs are rescaled, which is then seldom.
  static constexpr float kSlack = 8.0F;

  // Shared memory has the parts of the scores, the weights, and a factor for each line's outputs.
  static constexpr int kPartBytes = kLines * kStepTokens * 4;
  static constexpr int kWeights = kParts * kPartBytes;
  static constexpr int kWeightStride = (kStepTokens * 2) + 16;
  static constexpr int kFactors = kWeights + (kLines * kWeightStride);

 public:
  static constexpr int kBytes = round_up(kFactors + (kLines * 4), 128);

  // The lines are `heads` at a time of consecutive tokens.
  __device__ BlockAttention(SharedAddress base, const Bf16* queries, int lines, int heads)
      : base_(base), lines_(lines) {
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const int line = min((band() * 16) + (octet * 8) + (lane_index() / 4), lines - 1);
      const Bf16* query = queries + (line * kAbsorbedSize) + (lane_index() % 4 * 8);
#pragma unroll
      for (int k = 0; k < kLatentSteps; k += 2) {
        const uint4 vector = load_vector(query, ((part() * kLatentSteps) + k) * 2);
        queries_[octet][k] = {vector.x, vector.y};
        queries_[octet][k + 1] = {vector.z, vector.w};
      }
#pragma unroll
      for (int k = 0; k < kRopeSteps; ++k) {
        const int step = (part() * kRopeSteps) + k;
        queries_[octet][kLatentSteps + k] =
            *reinterpret_cast<const uint2*>(query + kLatentSize + (step / 2 * 32) + (step % 2 * 4));
      }
    }
    zero(outputs_);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      softmax_[round].later = min(soft_line(round), lines - 1) / heads;
    }
  }

  // The first line sees the tiles' tokens up to `last`.
  __device__ void attend(const TokenTiles& tiles, float scale, int last) {
    if (has_band(band())) {
      score(tiles);
    }
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (has_band(soft_line(round) / 16)) {
        soften(softmax_[round], soft_line(round), scale, last);
      }
    }
    __syncthreads();
    weigh(tiles.latents);
  }

  // `log_sums` may be null. A line that saw no token has zeros and minus infinity.
  __device__ void write(Bf16* outputs, float* log_sums) const {
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const float sum = reduce_lanes<8>(softmax_[round].sum, Sum{});
      if (const int line = soft_line(round); threadIdx.x % 8 == 0 && line < lines_) {
        factors()[line] = sum > 0.0F ? __frcp_rn(sum) : 0.0F;
        if (log_sums != nullptr) {
          log_sums[line] = softmax_[round].highest + __log2f(sum);
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int octet = 0; octet < 2 * kBands; ++octet) {
      if (const int line = (octet * 8) + (lane_index() / 4); line < lines_) {
        Bf16* target = outputs + (line * kLatentSize) + (warp_index() * kChannels);
        const float factor = factors()[line];
#pragma unroll
        for (int group = 0; group < kChannels / 32; ++group) {
          store_vector(target, (group * 4) + (lane_index() % 4),
                       pack_sums(outputs_ + (octet / 2 * kChannels / 2) + (group * 16), octet % 2, factor));
        }
      }
    }
  }

 private:
  struct Softmax {
    int later = 0;           // how many more tokens the line sees than the first
    float highest = -1e30F;  // scaled, and up to kSlack less than the highest score
    float sum = 0.0F;        // this thread's share
  };

  __device__ static int band() { return kBands == 1 ? 0 : warp_index() / kParts; }
  __device__ static int part() { return warp_index() % kParts; }
  __device__ static int soft_line(int round) { return (round * kWarps * 4) + static_cast<int>(threadIdx.x / 8); }
  __device__ bool has_band(int index) const { return kBands == 1 || index * 16 < lines_; }
  __device__ float* factors() const { return shared_pointer<float>(base_ + kFactors); }

  // Within a part. Four lines that are written together, two apart, use different banks.
  __device__ static SharedAddress score_offset(int line, int token) {
    return ((line * kStepTokens) + (token ^ (line / 2 % 4 * 8))) * 4;
  }

  // Tokens are the product's rows, since a lane's part of a right operand is of one line, and can be used as loaded.
  __device__ void score(const TokenTiles& tiles) const {
    const int lane = lane_index();
    const SharedAddress latents =
        tiles.latents + tile_offset<kStepTokens>(lane % 16, (part() * kLatentSteps * 2) + (lane / 16));
    const SharedAddress rope_keys =
        tiles.rope_keys + tile_offset<kStepTokens>(lane % 16, (part() * kRopeSteps * 2) + (lane / 16));
    float scores[2][kStepTokens / 4] = {};
#pragma unroll
    for (int k = 0; k < kLatentSteps + kRopeSteps; ++k) {
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        const uint4 keys =
            load_matrices(tile_step<kStepTokens>(k < kLatentSteps ? latents : rope_keys, first, k % kLatentSteps * 2));
        mma(scores[0] + (first / 4), keys, queries_[0][k].x, queries_[0][k].y);
        mma(scores[1] + (first / 4), keys, queries_[1][k].x, queries_[1][k].y);
      }
    }
    const SharedAddress target = base_ + (part() * kPartBytes) + score_offset((band() * 16) + (lane % 4 * 2), lane / 4);
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
#pragma unroll
      for (int i = 0; i < kStepTokens / 4; ++i) {
        *shared_pointer<float>((target ^ (i / 2 * 32)) + (((octet * 8) + (i % 2)) * kStepTokens * 4)) =
            scores[octet][i];
      }
    }
  }

  __device__ void soften(Softmax& softmax, int line, float scale, int last) const {
    const int token = threadIdx.x % 8 * 4;
    float x[4] = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float4 term = *shared_pointer<float4>(base_ + (i * kPartBytes) + score_offset(line, token));
      x[0] += term.x;
      x[1] += term.y;
      x[2] += term.z;
      x[3] += term.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = token + i > last + softmax.later ? -INFINITY : x[i] * scale;
    }
    const float top = reduce_lanes<8>(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])), Max{});
    float decay = 1.0F;
    if (top > softmax.highest + kSlack) {
      decay = fast_exp2(softmax.highest - top);
      softmax.highest = top;
    }
    softmax.sum *= decay;
#pragma unroll
    for (float& value : x) {
      value = fast_exp2(value - softmax.highest);
      softmax.sum += value;
    }
    *shared_pointer<uint2>(base_ + kWeights + (line * kWeightStride) + (token * 2)) = {pack_pair(x[0], x[1]),
                                                                                       pack_pair(x[2], x[3])};
    if (token == 0) {
      factors()[line] = decay;
    }
  }

  __device__ void rescale() {
    const auto decay = [&](int line) { return line < lines_ ? factors()[line] : 1.0F; };
    if (__all_sync(kAllLanes, decay(lane_index()) == 1.0F && (kLines <= 32 || decay(lane_index() + 32) == 1.0F))) {
      return;
    }
#pragma unroll
    for (int octet = 0; octet < 2 * kBands; ++octet) {
      const float factor = decay((octet * 8) + (lane_index() / 4));
#pragma unroll
      for (int i = octet % 2 * 2; i < kChannels / 2; i += 4) {
        outputs_[(octet / 2 * kChannels / 2) + i] *= factor;
        outputs_[(octet / 2 * kChannels / 2) + i + 1] *= factor;
      }
    }
  }

  __device__ void weigh(SharedAddress tile) {
    const int lane = lane_index();
    const SharedAddress latents =
        tile + tile_offset<kStepTokens>(lane % 16, (warp_index() * kChannels / 8) + (lane / 16));
    const SharedAddress weights = base_ + kWeights + (lane % 16 * kWeightStride) + (lane / 16 * 16);
    rescale();
#pragma unroll
    for (int first = 0; first < kStepTokens; first += 16) {
      uint4 values[kChannels / 16];
#pragma unroll
      for (int n = 0; n < kChannels / 16; ++n) {
        values[n] = load_matrices_transposed(tile_step<kStepTokens>(latents, first, 2 * n));
      }
#pragma unroll
      for (int index = 0; index < kBands; ++index) {
        if (index == 0 || has_band(index)) {
          const uint4 own = load_matrices(weights + (index * 16 * kWeightStride) + (first * 2));
          float* sums = outputs_ + (index * kChannels / 2);
#pragma unroll
          for (int n = 0; n < kChannels / 16; ++n) {
            mma(sums + (n * 8), own, values[n].x, values[n].y);
            mma(sums + (n * 8) + 4, own, values[n].z, values[n].w);
          }
        }
      }
    }
  }

  SharedAddress base_;
  int lines_;
  uint2 queries_[2][kLatentSteps + kRopeSteps];
  float outputs_[kBands * kChannels / 2];
  Softmax softmax_[kRounds];
};

}  // namespace moebius::cuda::latent
