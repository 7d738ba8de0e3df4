// What a consumer of the FP8 GEMM does with its finished sums.
#pragma once

#include "backend/cuda/kernels/gemm/narrow.cuh"
#include "backend/cuda/kernels/gemm/schedule.cuh"
#include "backend/cuda/kernels/gemm/widen.cuh"
#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda::fp8 {

inline constexpr int kConsumers = 2;
// Of a thread, for a slab of tokens by two of weights. Sums 4 * i and 4 * i + 1 are its upper token's, for two features
// from 8 * i + 2 * (lane % 4) on, and the next two are those of its lower token, eight further.
inline constexpr int kSums = kSlab;

// A warp stages its outputs in lines, one a token, which are padded to spread them over the banks. The copy engine
// takes them from there while the next tile begins. Gate-up's tiles are long and its outputs few, so it has lines for
// one slab of tokens only.
template <GemmKind kKind>
inline constexpr int kLineBytes = ((kKind == GemmKind::kGateUp ? 2 : 4) * kSlab) + 16;
template <GemmKind kKind>
inline constexpr int kStagingBytes = (kKind == GemmKind::kGateUp ? 16 : 32) * kLineBytes<kKind>;
// After those come the largest activations that each consumer has seen, twice over, so that one barrier a tile is
// enough.
template <GemmKind kKind>
inline constexpr int kOutputBytes = (kConsumers * 4 * kStagingBytes<kKind>)+(2 * kConsumers * kFp8Tokens * 4);

inline constexpr int kFirstFreeBarrier = 5;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Of one of the warp's 32 tokens: lane 16 * slab + i has token i of that slab. The row is negative past the last token.
struct Destination {
  int row;
  float weight;
};

template <GemmKind kKind>
class Outputs {
  static constexpr bool kGated = kKind == GemmKind::kGateUp;
  using Sums = float[2][kSums];

 public:
  __device__ Outputs(const Gemm& gemm, SharedAddress memory, int consumer)
      : gemm_(gemm), memory_(memory), consumer_(consumer) {}

  __device__ Destination look_up(const Work& work) const {
    if constexpr (kGated) {
      GateAdjuster(gemm_, work.tile.expert).prefetch(work.first_feature + (consumer_ * kSlab) + (2 * lane_index()));
    }
    const int token = token_of(lane_index() / 16, lane_index() % 16);
    if (token >= work.tile.count) {
      return {-1, 0.0F};
    }
    const int row = output_row<kKind>(gemm_, work.tile, token);
    return {row, kGated ? gemm_.routing_weights[row] : 0.0F};
  }

  __device__ void write(Sums& sums, const Work& work, const Destination& destination) {
    if (gemm_.weights[0].packed.row_scales.data != nullptr) {
      scale_features(sums, work);
    }
    const int first_feature = work.first_feature + (consumer_ * (kGated ? kSlab : 2 * kSlab));
    if constexpr (kGated) {
      if (!gemm_.gating.is_plain()) {
        adjust_gates(sums, work.tile.expert, first_feature);
      }
      activate(sums, destination);
      if (gemm_.output_run > 0) {
        return write_fp8(sums, first_feature, destination.row);
      }
    } else if (kKind == GemmKind::kLinear && gemm_.float_outputs != nullptr) {
      return write_floats(sums, first_feature, destination.row);
    }
    write_bf16(sums, first_feature, work, destination.row);
  }

  // Before the block exits.
  __device__ void finish() const { await_bulk_stores(); }

 private:
  __device__ int token_of(int slab, int i) const { return (slab * kSlab) + (warp_ * 16) + i; }
  template <typename T>
  __device__ static T of_token(T value, int slab, int i) {
    return __shfl_sync(kAllLanes, value, (slab * 16) + i);
  }
  __device__ SharedAddress staging() const { return memory_ + (((consumer_ * 4) + warp_) * kStagingBytes<kKind>); }

  __device__ void scale_features(Sums& sums, const Work& work) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const StackedRow at = slab_start<kKind>(gemm_, work, (consumer_ * 2) + half);
      float scales[2];  // of two neighbouring features
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        scales[odd] = row_scale_of(gemm_.weights[at.matrix], work.tile.expert, at.row + (2 * lane_index()) + odd);
      }
#pragma unroll
      for (int i = 0; i < kSums / 2; i += 4) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const float scale = __shfl_sync(kAllLanes, scales[odd], i + (lane_index() % 4));
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            sums[j / 2][(half * kSums / 2) + i + (j % 2 * 2) + odd] *= scale;
          }
        }
      }
    }
  }

  __device__ void adjust_gates(Sums& sums, int expert, int first_feature) const {
    const GateAdjuster adjuster(gemm_, expert);
    const int own = first_feature + (2 * lane_index());
    const std::uint32_t pairs[2] = {adjuster.biases(own), adjuster.biases(own + 1)};
#pragma unroll
    for (int i = 0; i < kSums / 2; i += 4) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const std::uint32_t biases = __shfl_sync(kAllLanes, pairs[odd], i + (lane_index() % 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float* gate = &sums[j / 2][i + (j % 2 * 2) + odd];
          adjuster.adjust(gate[0], gate[kSums / 2], biases);
        }
      }
    }
  }

  // Leaves the activations in the first half of the sums.
  __device__ static void activate(Sums& sums, const Destination& destination) {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float weights[2] = {of_token(destination.weight, slab, lane_index() / 4),
                                of_token(destination.weight, slab, (lane_index() / 4) + 8)};
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        sums[slab][i] = swiglu(sums[slab][i], sums[slab][i + (kSums / 2)]) * weights[i % 4 / 2];
      }
    }
  }

  __device__ void write_bf16(const Sums& sums, int first_feature, const Work& work, int own_row) const {
    constexpr int kFeatures = kGated ? kSlab : 2 * kSlab;
    constexpr int kSlabsAtOnce = kGated ? 1 : 2;
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < 2; first += kSlabsAtOnce) {
      await_bulk_stores_read();
      __syncwarp();
#pragma unroll
      for (int slab = first; slab < first + kSlabsAtOnce && token_of(slab, 0) < work.tile.count; ++slab) {
        const SharedAddress line = staging() + ((((slab - first) * 16) + (lane % 16)) * kLineBytes<kKind>);
#pragma unroll
        for (int i = 0; i < kFeatures / 16; ++i) {
          const float* s = sums[slab] + (i * 8);
          store_matrices(line + (i * 32) + (lane / 16 * 16),
                         {pack_pair(s[0], s[1]), pack_pair(s[2], s[3]), pack_pair(s[4], s[5]), pack_pair(s[6], s[7])});
        }
      }
      fence_async_proxy();
      __syncwarp();
      const int features = min(kFeatures, gemm_.features - first_feature);
      if (own_row >= 0 && features > 0 && lane / 16 / kSlabsAtOnce == first) {
        store_bulk(row_of(gemm_.outputs, (own_row * gemm_.splits) + work.split, gemm_.output_stride) + first_feature,
                   staging() + ((lane - (first * 16)) * kLineBytes<kKind>), features * 2);
      }
      __syncwarp();
    }
  }

  __device__ void write_floats(const Sums& sums, int first_feature, int own_row) const {
    const int feature = first_feature + (lane_index() % 4 * 2);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = of_token(own_row, j / 2, (j % 2 * 8) + (lane_index() / 4));
      float* target = row_of(gemm_.float_outputs, row, gemm_.output_stride) + feature;
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        if (const float* s = sums[j / 2] + (i * 4) + (j % 2 * 2); row >= 0 && feature + (i * 8) < gemm_.features) {
          *reinterpret_cast<float2*>(target + (i * 8)) = {s[0] * gemm_.scale, s[1] * gemm_.scale};
        }
      }
    }
  }

  // As [slab, lower][band]: the largest magnitude in the run that has that band of the consumer's two.
  __device__ void find_largest(const Sums& sums, float (&largest)[4][2]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        float most = 0.0F;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          most = fmaxf(most, fabsf(sums[j / 2][(band * 16) + (i / 2 * 4) + (j % 2 * 2) + (i % 2)]));
        }
        largest[j][band] = reduce_lanes<4>(most, Max{});
      }
      if (gemm_.output_run > kBand) {
        largest[j][0] = largest[j][1] = fmaxf(largest[j][0], largest[j][1]);
      }
    }
    if (gemm_.output_run < kLongestRun) {
      return;
    }
    turn_ ^= 1;
    float* seen =
        shared_pointer<float>(memory_ + (kConsumers * 4 * kStagingBytes<kKind>)) + (turn_ * kConsumers * kFp8Tokens);
    const auto token = [&](int j) { return token_of(j / 2, (j % 2 * 8) + (lane_index() / 4)); };
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (lane_index() % 4 == 0) {
        seen[(consumer_ * kFp8Tokens) + token(j)] = largest[j][0];
      }
    }
    asm volatile("bar.sync %0, 64;" ::"r"(1 + warp_) : "memory");  // with the warp that has the same tokens
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      largest[j][0] = largest[j][1] = fmaxf(largest[j][0], seen[((1 - consumer_) * kFp8Tokens) + token(j)]);
    }
  }

  __device__ void write_fp8(const Sums& sums, int first_feature, int own_row) {
    const int lane = lane_index();
    const int run = gemm_.output_run;
    const int row_bytes = fp8_row_bytes(gemm_.features, run);
    auto* outputs = reinterpret_cast<std::byte*>(gemm_.outputs);
    float largest[4][2];
    find_largest(sums, largest);
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      __syncwarp();
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int token = (lower * 8) + (lane / 4);
        const int row = of_token(own_row, slab, token);
#pragma unroll
        for (int band = 0; band < 2; ++band) {
          const Narrowing narrowing(largest[(slab * 2) + lower][band]);
#pragma unroll
          for (int i = band * 4; i < (band * 4) + 4; ++i) {
            const float* s = sums[slab] + (i * 4) + (lower * 2);
            *shared_pointer<std::uint16_t>(staging() + (token * kLineBytes<kKind>)+(i * 8) + (lane % 4 * 2)) =
                narrowing.pair(s[0], s[1]);
          }
          const int feature = first_feature + (band * kBand);
          if (row >= 0 && lane % 4 == 0 && feature < gemm_.features && (feature & (run - 1)) == 0) {
            reinterpret_cast<float*>(row_of(outputs, row, row_bytes) + gemm_.features)[feature >> (31 - __clz(run))] =
                narrowing.scale();
          }
        }
      }
      __syncwarp();
      const int feature = first_feature + (lane % 4 * 16);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int token = (lower * 8) + (lane / 4);
        const uint4 value = *shared_pointer<uint4>(staging() + (token * kLineBytes<kKind>)+(lane % 4 * 16));
        if (const int row = of_token(own_row, slab, token); row >= 0 && feature < gemm_.features) {
          *reinterpret_cast<uint4*>(row_of(outputs, row, row_bytes) + feature) = value;
        }
      }
    }
  }

  const Gemm& gemm_;
  SharedAddress memory_;
  int consumer_;
  int warp_ = uniform(warp_index() % 4);
  int turn_ = 0;
};

#endif

}  // namespace moebius::cuda::fp8
