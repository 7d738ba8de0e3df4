// What attention keeps in the workspace.
#pragma once

#include "backend/cuda_memory/scratch.h"
#include "base/bump_allocator.h"
#include "device/dimensions.h"

namespace moebius::cuda {

constexpr int qkv_width(const Mixer& mixer) { return mixer.query_width() + mixer.key_width() + mixer.value_width(); }

struct AttentionBuffers {
  float* all_heads = nullptr;  // what is projected where norms span heads, of which qkv gets the rank's own
  Bf16* qkv = nullptr;         // later, the output projection's FP8 inputs
  Bf16* attended = nullptr;
  DecodePartials partials;
};

// For every mixer of this kind in `dimensions`. Throws if the kernels cannot run one.
AttentionBuffers allocate_attention(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors);

}  // namespace moebius::cuda
