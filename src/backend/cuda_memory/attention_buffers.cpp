#include "backend/cuda_memory/attention_buffers.h"

#include <algorithm>
#include <format>

#include "base/error.h"

namespace moebius::cuda {

AttentionBuffers allocate_attention(BumpAllocator& allocator, const Dimensions& dimensions, int multiprocessors) {
  const auto most = [&](const auto& size_of) -> std::size_t {
    return dimensions.most(
        [&](const Mixer& mixer) { return mixer.kind == Mixer::Kind::kAttention ? std::invoke(size_of, mixer) : 0; });
  };
  if (const std::size_t group = most([](const Mixer& m) { return m.query_heads / m.kv_heads; });
      group > kMaxHeadGroup) {
    throw Error(std::format("the model has {} query heads for each KV head, and the CUDA kernels take at most {}",
                            group, kMaxHeadGroup));
  }
  const auto qkv_width = [](const Mixer& m) { return m.query_width() + m.key_width() + m.value_width(); };
  const std::size_t rows = std::max(dimensions.max_tp_rows, dimensions.max_ep_rows);
  const std::size_t decode_blocks =
      most([&](const Mixer& m) { return std::max(multiprocessors * kDecodeBlocksPerMultiprocessor, m.kv_heads); });
  return {.all_heads =
              allocator.take<float>(rows, most([&](const Mixer& m) { return m.norms_span_heads ? qkv_width(m) : 0; })),
          .qkv = allocator.take<Bf16>(rows, most(qkv_width)),
          .attended = allocator.take<Bf16>(rows, most(&Mixer::output_width)),
          .partials = {.split_heads = allocator.take<SplitHead>(decode_blocks),
                       .outputs = allocator.take<float>(2 * decode_blocks * kMaxHeadGroup, most(&Mixer::value_size)),
                       .log_sums = allocator.take<float>(2 * decode_blocks * kMaxHeadGroup)}};
}

}  // namespace moebius::cuda
