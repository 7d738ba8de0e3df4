// A token's way into the latent cache, and out again for the expanded form.
#include "backend/cuda/kernels/latent/tokens.cuh"
#include "backend/cuda/kernels/norm.cuh"

namespace moebius::cuda::latent {
namespace {

constexpr int kThreads = 128;

__device__ Floats norm_weights(const Norm& norm, int vector) {
  return Floats::of(load_vector(norm.weight, vector)).plus(norm.offset);
}

__device__ void cache_latent(const Bf16* raw, const Norm& norm, KvFormat format, const CachedToken& token) {
  const int lane = lane_index();
  const Floats weights[2] = {norm_weights(norm, lane), norm_weights(norm, lane + 32)};
  await_inputs();
  Floats x[2] = {Floats::of(load_vector(raw, lane)), Floats::of(load_vector(raw, lane + 32))};
  const float squares = reduce_lanes(x[0].sum_of_squares() + x[1].sum_of_squares(), Sum{});
  const float factor = rsqrtf((squares / kLatentSize) + norm.epsilon);
  x[0] = x[0].times(weights[0], factor);
  x[1] = x[1].times(weights[1], factor);
  if (format == KvFormat::kBf16) {
    store_vector(token.latent(), lane, x[0].packed());
    store_vector(token.latent(), lane + 32, x[1].packed());
    return;
  }
  const std::uint32_t largest =
      max(__float_as_uint(largest_magnitude<32>(x[0])), __float_as_uint(largest_magnitude<32>(x[1])));
  const Bf16 scale = kv_scale(__uint_as_float(largest), 0.0F);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    reinterpret_cast<uint2*>(token.codes())[lane + (32 * half)] = narrow_codes(x[half], scale);
  }
  if (lane == 0) {
    *token.scale() = scale;
  }
}

__device__ void cache_rope_key(const Bf16* raw, const Turner& turner, const CachedToken& token) {
  const int lane = lane_index();
  await_inputs();
  if (lane < 4) {
    uint4 early = load_vector(raw, lane);
    uint4 late = load_vector(raw, lane + 4);
    turner.turn(early, late);
    store_vector(token.rope_key(), lane, early);
    store_vector(token.rope_key(), lane + 4, late);
  }
}

// Each four lanes work out the whole key.
__device__ void cache_index_key(const Bf16* raw, const NewTokens& tokens, const Turner& turner,
                                const CachedToken& token) {
  const auto vector = [](int i) { return (lane_index() % 4) + (4 * i); };
  Floats weights[4];
  uint4 biases[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weights[i] = norm_weights(tokens.index_norm, vector(i));
    biases[i] = load_vector(tokens.index_bias, vector(i));
  }
  await_inputs();
  Floats x[4];
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[i] = Floats::of(load_vector(raw, vector(i)));
#pragma unroll
    for (const float value : x[i].at) {
      sum += value;
    }
  }
  const float mean = reduce_lanes<4>(sum, Sum{}) / kIndexSize;
  float squares = 0.0F;
#pragma unroll
  for (Floats& part : x) {
#pragma unroll
    for (float& value : part.at) {
      value -= mean;
    }
    squares += part.sum_of_squares();
  }
  const float factor = rsqrtf((reduce_lanes<4>(squares, Sum{}) / kIndexSize) + tokens.index_norm.epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[i] = x[i].times(weights[i], factor);
    x[i].add(Floats::of(biases[i]));
  }
  turner.turn(x[0], x[1]);
  if (lane_index() < 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_transposed(token.index_key(), vector(i), x[i].packed());
    }
  }
}

// Calls visit(vector, values, weights) for the lane's vectors of a row, with enough loads in flight for a published
// rank.
template <typename Visit>
__device__ void for_own_vectors(const Bf16* row, const Norm& norm, int vectors, Visit visit) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = lane_index(); first < vectors; first += 32 * kAtOnce) {
    uint4 values[kAtOnce];
    uint4 weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      values[i] = load_vector(row, min(first + (32 * i), vectors - 1));
      weights[i] = load_vector(norm.weight, min(first + (32 * i), vectors - 1));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + (32 * i) < vectors) {
        visit(first + (32 * i), Floats::of(values[i]), Floats::of(weights[i]).plus(norm.offset));
      }
    }
  }
}

__device__ void norm_query_inputs(const Bf16* raw, const Norm& norm, int rank, Bf16* normed) {
  await_inputs();
  float squares = 0.0F;
  for_own_vectors(raw, norm, rank / 8, [&](int, const Floats& x, const Floats&) { squares += x.sum_of_squares(); });
  const float factor = rsqrtf((reduce_lanes(squares, Sum{}) / rank) + norm.epsilon);
  for_own_vectors(raw, norm, rank / 8, [&](int vector, const Floats& x, const Floats& weights) {
    store_vector(normed, vector, x.times(weights, factor).packed());
  });
}

__device__ void prefetch_key_weights(const Layer& layer, int head) {
  constexpr int kRowLines = kLatentSize * 2 / 128;
  for (int row = threadIdx.x / kRowLines; row < layer.plain_size(); row += kThreads / kRowLines) {
    prefetch_line(row_of(layer.latent_up.data, (head * layer.up_rows()) + row, layer.latent_up.stride) +
                  (threadIdx.x % kRowLines * 64));
  }
}

// A block takes a row, and each of its warps one part of it. Any further blocks each prefetch for a head.
__global__ __launch_bounds__(kThreads) void cache_kernel(const __grid_constant__ Layer layer, const NewTokens tokens) {
  release_next_kernel();
  const Mixer& mixer = layer.mixer;
  const int row = blockIdx.x;
  if (row >= layer.batch.rows) {
    return prefetch_key_weights(layer, row - layer.batch.rows);
  }
  const int position = layer.batch.positions[row];
  if (position == kPadding) {
    return await_inputs();
  }
  prefetch_norm(tokens.query_norm, mixer.query_rank);
  const Bf16* raw = row_of(tokens.projected, row, tokens.stride);
  const CachedToken token(layer, place_of(table_of(layer, row), position));
  if (const int page = threadIdx.x * 32; row < layer.batch.decode_rows && page <= position / kPageTokens) {
    prefetch_line(table_of(layer, row) + page);  // for attention
  }
  const bool indexes = mixer.indexer.heads > 0;
  if (const int part = warp_index(); part == 0) {
    cache_latent(raw, tokens.latent_norm, layer.kv.format, token);
  } else if (part == 1) {
    cache_rope_key(raw + kLatentSize, Turner(layer, position, mixer.rope.interleaved), token);
  } else if (part == 2 && indexes) {
    cache_index_key(raw + kAbsorbedSize, tokens, Turner(layer, position, mixer.indexer.interleaved), token);
  } else if (part == 3 && mixer.query_rank > 0) {
    norm_query_inputs(raw + kAbsorbedSize + (indexes ? kIndexSize : 0), tokens.query_norm, mixer.query_rank,
                      row_of(tokens.query_inputs, row, mixer.query_rank));
  }
}

// A warp takes a token.
__global__ __launch_bounds__(kThreads) void gather_kernel(const __grid_constant__ Layer layer,
                                                          const __grid_constant__ Pass pass,
                                                          const ExpandedBuffers buffers) {
  release_next_kernel();
  const int lane = lane_index();
  const int line = (blockIdx.x * (kThreads / 32)) + warp_index();
  if (line >= pass.lines) {
    return;
  }
  int index = pass.count - 1;
  while (pass.segments[index].first_line > line) {
    --index;
  }
  const Segment& segment = pass.segments[index];
  const int position = segment.tokens.first + line - segment.first_line;
  const CachedToken token(layer, place_of(table_of(layer, segment.rows.first), position));
  await_inputs();
  const auto read = [&](int vector) {
    return layer.kv.format == KvFormat::kBf16
               ? load_vector(token.latent(), vector)
               : widen_latent(reinterpret_cast<const uint2*>(token.codes())[vector], *token.scale());
  };
  const uint4 parts[3] = {read(lane), read(lane + 32), load_vector(token.rope_key(), lane % kRopeVectors)};
  store_vector(row_of(buffers.latents, line, kLatentSize), lane, parts[0]);
  store_vector(row_of(buffers.latents, line, kLatentSize), lane + 32, parts[1]);
  if (lane < kRopeVectors) {
    store_vector(row_of(buffers.rope_keys, line, kLatentRopeSize), lane, parts[2]);
  }
}

}  // namespace

void cache_tokens(Queue& queue, const Layer& layer, const NewTokens& tokens) {
  // With more heads, the queries' own weights would push these out of L2 again. More rows gain nothing by it.
  const int heads = layer.mixer.query_heads;
  const bool prefetches = layer.batch.decode_rows > 0 && layer.batch.rows <= 16 && heads <= 32;
  launch<cache_kernel>(queue, {layer.batch.rows + (prefetches ? heads : 0), kThreads}, layer, tokens);
}

void gather_tokens(Queue& queue, const Layer& layer, const Pass& pass, const ExpandedBuffers& buffers) {
  launch<gather_kernel>(queue, {ceil_div(pass.lines, kThreads / 32), kThreads}, layer, pass, buffers);
}

}  // namespace moebius::cuda::latent
