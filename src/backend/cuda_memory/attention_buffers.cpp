#include "backend/cuda_memory/attention_buffers.h"

#include <algorithm>
#include <array>
#include <format>
#include <utility>

#include "base/error.h"

namespace moebius::cuda {
namespace {

void refuse_unless_supported(const Mixer& mixer) {
  if (mixer.kind != Mixer::Kind::kAttention) {
    return;
  }
  if (mixer.query_heads > kMaxHeadGroup * mixer.kv_heads) {
    throw Error(std::format("the model has {} query heads for each KV head, and the CUDA kernels take at most {}",
                            mixer.query_heads / mixer.kv_heads, kMaxHeadGroup));
  }
  constexpr std::array<std::pair<int, int>, 4> kSizes{{{64, 64}, {128, 128}, {192, 128}, {256, 256}}};
  if (std::ranges::count(kSizes, std::pair(mixer.head_size, mixer.value_size)) == 0) {
    throw Error(
        std::format("the model's heads have keys of {} and values of {}, and the CUDA kernels take only 64, 128 or 256 "
                    "for both, or 192 and 128",
                    mixer.head_size, mixer.value_size));
  }
}

}  // namespace

AttentionBuffers allocate_attention(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors) {
  const auto most = [&](const auto& size_of) -> std::size_t {
    return dimensions.most(
        [&](const Mixer& mixer) { return mixer.kind == Mixer::Kind::kAttention ? std::invoke(size_of, mixer) : 0; });
  };
  std::ranges::for_each(dimensions.mixers, refuse_unless_supported);
  const std::size_t rows = std::max(dimensions.max_tp_rows, dimensions.max_ep_rows);
  const std::size_t decode_blocks =
      most([&](const Mixer& m) { return std::max(multiprocessors * kDecodeBlocksPerMultiprocessor, m.kv_heads); });
  return {.all_heads =
              allocator.take<float>(rows, most([&](const Mixer& m) { return m.norms_span_heads ? qkv_width(m) : 0; })),
          .qkv = allocator.take<Bf16>(rows, most(qkv_width)),
          .attended = allocator.take<Bf16>(rows, most(&Mixer::output_width)),
          .partials = {.outputs = allocator.take<float>(2 * decode_blocks * kMaxHeadGroup, most(&Mixer::value_size)),
                       .log_sums = allocator.take<float>(2 * decode_blocks * kMaxHeadGroup)}};
}

}  // namespace moebius::cuda
