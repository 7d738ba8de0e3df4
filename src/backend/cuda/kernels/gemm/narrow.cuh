// Rounding activations to FP8, a run of them at a time.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/common.cuh"
#include "base/small_floats.h"

namespace moebius::cuda {

class Narrowing {
 public:
  // `largest` is the run's largest magnitude.
  __device__ explicit Narrowing(float largest)
      : scale_(fmaxf(largest, 1e-30F) / kLargestE4m3), inverse_(1.0F / scale_) {}

  [[nodiscard]] __device__ float scale() const { return scale_; }
  [[nodiscard]] __device__ std::uint16_t pair(float low, float high) const {
    return __nv_cvt_float2_to_fp8x2({low * inverse_, high * inverse_}, __NV_SATFINITE, __NV_E4M3);
  }

 private:
  float scale_;
  float inverse_;
};

}  // namespace moebius::cuda
