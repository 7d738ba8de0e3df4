#include "backend/cuda_memory/exact_buffers.h"

#include <algorithm>

namespace moebius::cuda {

ExactBuffers allocate_exact(BumpAllocator& allocator, const Dimensions& dimensions) {
  // A step with more segments than this has room for has enough rows to fill the card without cutting them all.
  constexpr std::size_t kMostPartialFloats = std::size_t{1} << 24U;
  const Dimensions& d = dimensions;
  if (!d.exact) {
    return {};
  }
  const std::size_t tp_rows = d.ranks > 1 ? d.max_tp_rows : 0;
  const std::size_t ep_rows = d.ranks > 1 ? d.max_ep_rows : 0;
  const std::size_t segment_floats = d.most([](const Mixer& mixer) {
    return mixer.query_heads * ((mixer.kind == Mixer::Kind::kLatent ? kLatentSize : mixer.value_size) + 2);
  });
  const std::size_t floats = std::min(kMostPartialFloats, segment_floats * std::max(d.max_tp_rows, d.max_ep_rows) *
                                                              (ContextSegment::around(d.max_context).index + 1));
  return {.joined = {allocator.take<Bf16>(tp_rows, d.joined_width),
                     allocator.take<Bf16>(d.tp_mlp_width > 0 ? tp_rows : 0, d.joined_width)},
          .terms = allocator.take<Bf16>(std::max(tp_rows, ep_rows * d.experts_per_token), d.hidden),
          .partials = {allocator.take<float>(floats), floats}};
}

ExactBuffers exact_buffers(std::byte* start, const Dimensions& dimensions) {
  BumpAllocator allocator(start, 1024);
  return allocate_exact(allocator, dimensions);
}

}  // namespace moebius::cuda
