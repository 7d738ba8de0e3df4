// All that a tile of the delta rule needs no state for. Warps work alone. One convolves either two value heads, or a
// query and its key, from which it goes on to the matrices T and A of every value head that uses them.
#include "backend/cuda/kernels/delta/tiles.cuh"

namespace moebius::cuda::delta {
namespace {

constexpr int kPreparingWarps = 4;
constexpr int kLineBytes = (2 * kVectors + 1) * 16;  // a token of two heads, and a gap that spreads lines over banks
constexpr int kWarpBytes = (kPastInputs + kPageTokens) * kLineBytes;

// The first block of a chunk, with room for the tiles of those before it wherever in a page they start.
constexpr int first_block(int rows_before, int chunks_before) {
  return (rows_before / kPageTokens) + (2 * chunks_before);
}

__device__ int first_block_of(const Batch& batch, int chunk) {
  return first_block(batch.chunks[chunk].first_row - batch.decode_rows, chunk);
}

__device__ int chunk_of_block(const Batch& batch, int block) {
  int chunk = 0;
  for (int end = batch.chunk_count; end - chunk > 1;) {
    const int middle = (chunk + end) / 2;
    if (first_block_of(batch, middle) <= block) {
      chunk = middle;
    } else {
      end = middle;
    }
  }
  return chunk;
}

// Each half of the warp takes a head. Also leaves the results in the first lines, with zeros outside the chunk.
__device__ void convolve_tile(const DeltaRule& rule, const TiledChunk& chunk, int first_row, int part, int head,
                              SharedAddress lines) {
  const int vector = lane_index() % kVectors;
  const SharedAddress mine = lines + (lane_index() * 16);
  const auto line = [&](int index) { return shared_pointer<uint4>(mine + (index * kLineBytes)); };
  const Bf16* column = projected(rule, part, head) + (vector * 8);
#pragma unroll
  for (int i = 0; i < kPastInputs + kPageTokens; ++i) {
    const int row = first_row + i - kPastInputs;
    copy_async(mine + (i * kLineBytes), row_of(column, row, rule.stride), chunk.has(row));
  }
  commit_copies();
  const Convolution convolution(rule, part, head, vector);
  Bf16* target = part == kValue ? outputs_of(rule, head) : queries_of(rule, head) + (part * kDeltaHeadSize);
  const int stride = (part == kValue ? rule.value_heads : 2 * rule.key_heads) * kDeltaHeadSize;
  // Lines before the chunk are zeros so far. The second tile has some if the first is short.
  const int oldest_line = chunk.first_row - first_row;
  const State* read = oldest_line > -kPastInputs ? read_state(rule, chunk.first_row, head) : nullptr;
  await_copies<0>();
  if (read != nullptr) {
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      if (const uint4 past = read->inputs[part][i][vector]; oldest_line + i >= 0) {
        *line(oldest_line + i) = past;
      }
    }
  }

  Floats inputs[kDeltaTaps] = {{}, Floats::of(*line(0)), Floats::of(*line(1)), Floats::of(*line(2))};
#pragma unroll 4
  for (int token = 0; token < kPageTokens; ++token) {
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      inputs[i] = inputs[i + 1];
    }
    inputs[kPastInputs] = Floats::of(*line(token + kPastInputs));
    const uint4 result = normed(rule, part, convolution.apply(inputs)).packed();
    const bool inside = chunk.has(first_row + token);
    *line(token) = inside ? result : uint4{};
    if (inside) {
      store_vector(row_of(target, first_row + token, stride), vector, result);
    }
  }
}

struct alignas(16) Products {
  float keys[kPageTokens][kPageTokens];     // K K'
  float queries[kPageTokens][kPageTokens];  // Q K'
};

// They take the place of the queries and keys.
__device__ const Products& multiply_keys(SharedAddress lines) {
  __syncwarp();
  const SharedAddress mine = lines + (lane_index() % 16 * kLineBytes) + (lane_index() / 16 * 16);
  Floats keys;
  Floats queries;
#pragma unroll
  for (int square = 0; square < kSquares; ++square) {
    const uint4 key = load_matrices(mine + ((kSquares + square) * 32));
    multiply(keys, key, other_side(key));
    multiply(queries, load_matrices(mine + (square * 32)), other_side(key));
  }
  __syncwarp();
  Products& products = *shared_pointer<Products>(lines);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    products.keys[square_row(i)][square_column(i)] = keys.at[i];
    products.queries[square_row(i)][square_column(i)] = queries.at[i];
  }
  __syncwarp();
  return products;
}

// Each half of the warp takes a head, and a lane finds its token's columns, by substitution in FP32.
__device__ void solve_tile(const DeltaRule& rule, const TiledChunk& chunk, int first_row, int head,
                           const Products& products) {
  const int token = lane_index() % kPageTokens;
  const int row = first_row + token;
  const auto of_token = [](float value, int other) { return __shfl_sync(kAllLanes, value, other, kPageTokens); };
  Strengths::OfToken own;
  int written_state = -1;
  if (chunk.has(row)) {
    written_state = rule.batch.written_states[row];
    own = Strengths(rule, head).at(rule, row, head);
  }
  float log2_before = own.log2_decay;
#pragma unroll
  for (int distance = 1; distance < kPageTokens; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log2_before, distance, kPageTokens);
    log2_before += token >= distance ? earlier : 0.0F;
  }

  float undecayed[kPageTokens];
  Floats solution[2];
  Floats attention[2];
  float decay = 0.0F;
#pragma unroll
  for (int i = 0; i < kPageTokens; ++i) {
    float rest = i == token ? 1.0F : 0.0F;
#pragma unroll
    for (int j = 0; j < i; ++j) {
      rest -= products.keys[i][j] * undecayed[j];
    }
    undecayed[i] = of_token(own.beta, i) * rest;
    const float log2_decay = of_token(log2_before, i) - log2_before;
    decay = i >= token ? fast_exp2(log2_decay) : 0.0F;
    solution[i / 8].at[i % 8] = decay * undecayed[i];
    attention[i / 8].at[i % 8] = decay * products.queries[i][token];
  }
  if (chunk.has(row)) {
    static_assert(sizeof(DeltaToken) == 5 * sizeof(uint4));
    auto* vectors = reinterpret_cast<uint4*>(row_of(rule.buffers.tokens, head, rule.batch.rows) + row);
    vectors[0] = solution[0].packed();
    vectors[1] = solution[1].packed();
    vectors[2] = attention[0].packed();
    vectors[3] = attention[1].packed();
    vectors[4] = {__float_as_uint(fast_exp2(log2_before)), __float_as_uint(decay),
                  static_cast<std::uint32_t>(written_state), 0};
  }
}

constexpr int warps_of_tile(const DeltaRule& rule) { return rule.key_heads + ceil_div(rule.value_heads, 2); }

// It does not release the next kernel early, whose few blocks would crowd onto the first multiprocessors to be free.
__global__ __launch_bounds__(kPreparingWarps * 32, 4) void prepare_kernel(const __grid_constant__ DeltaRule rule) {
  const int blocks_of_tile = ceil_div(warps_of_tile(rule), kPreparingWarps);
  const int block = blockIdx.x / blocks_of_tile;
  const int task = (blockIdx.x % blocks_of_tile * kPreparingWarps) + warp_index();
  const int index = chunk_of_block(rule.batch, block);
  const TiledChunk chunk(rule.batch, index);
  const int tile = block - first_block_of(rule.batch, index);
  await_inputs();
  if (tile >= chunk.tiles() || task >= warps_of_tile(rule)) {
    return;
  }

  // Where heads are odd in number, both halves of a warp take the last.
  const int half = lane_index() / 16;
  const int group = rule.value_heads / rule.key_heads;
  const bool has_keys = task < rule.key_heads;
  const int head = has_keys ? task * group : min((2 * (task - rule.key_heads)) + half, rule.value_heads - 1);
  const int first_row = chunk.row_at(tile, 0);
  const SharedAddress lines = shared_base() + (warp_index() * kWarpBytes);
  convolve_tile(rule, chunk, first_row, has_keys ? half : kValue, head, lines);
  if (has_keys) {
    const Products& products = multiply_keys(lines);
#pragma unroll 1
    for (int member = 0; member < group; member += 2) {
      solve_tile(rule, chunk, first_row, head + min(member + half, group - 1), products);
      __syncwarp();  // or the compiler keeps all products in registers
    }
  }
}

}  // namespace
}  // namespace moebius::cuda::delta

namespace moebius::cuda {

void prepare_delta_tiles(Queue& queue, const DeltaRule& rule) {
  using namespace delta;
  const int blocks = first_block(rule.batch.rows - rule.batch.decode_rows, rule.batch.chunk_count) *
                     ceil_div(warps_of_tile(rule), kPreparingWarps);
  launch<prepare_kernel>(queue, {dim3(blocks), kPreparingWarps * 32, (kPreparingWarps * kWarpBytes) + kSharedSlack},
                         rule);
}

}  // namespace moebius::cuda
