// The absorbed form's products with each head's own weights: the key's before attention, and the value's after it.
//
// A block keeps a slab of one head's weights, which it fetches while the previous kernel still runs. Its warps take
// turns at the rows, sixteen at a time, and read those straight into registers.
#include <algorithm>

#include "backend/cuda/kernels/latent/tokens.cuh"

namespace moebius::cuda::latent {
namespace {

constexpr int kThreads = 128;
constexpr int kAbsorbBlocks = 4;  // on a multiprocessor
constexpr int kValueBlocks = 3;
constexpr int kBlockRows = kThreads / 32 * 16;
constexpr int kKeyColumns = 128;  // of a slab of key weights
constexpr int kKeySlabs = kLatentSize / kKeyColumns;
constexpr int kMaxPlainGroups = kMaxHeadSize / 32;
constexpr int kValueRows = 32;  // of a slab of value weights

// The weight row that a slab's line holds. Among 32 lines, lane q of four then meets rows 8q to 8q + 7: a vector.
__device__ int weight_row(int line) { return (line / 32 * 32) + (line % 8 / 2 * 8) + (line % 32 / 8 * 2) + (line % 2); }

// Calls visit(upper, lower) with the lane's two rows, counted from the first. Past the last they repeat it, and so
// write the same bits. Each `sharers` warps have the same rows.
template <typename Visit>
__device__ void for_own_rows(int count, int sharers, Visit visit) {
  for (int first = (blockIdx.z * kBlockRows) + (warp_index() / sharers * 16); first < count;
       first += gridDim.z * kBlockRows) {
    const int upper = first + (lane_index() / 4);
    visit(min(upper, count - 1), min(upper + 8, count - 1));
  }
}

__device__ const Bf16* own_query(const Layer& layer, int row) {
  return row_of(layer.queries, row, layer.query_stride) + (blockIdx.y * layer.mixer.head_size);
}

__device__ const Bf16* own_weights(const Layer& layer, int row) {
  return row_of(layer.latent_up.data, (blockIdx.y * layer.up_rows()) + row, layer.latent_up.stride);
}

__device__ int own_line(const Layer& layer, int row) { return (row * layer.mixer.query_heads) + blockIdx.y; }

// Four lanes take a row.
__device__ void turn_queries(const Layer& layer, Range rows, Bf16* absorbed) {
  const int quarter = lane_index() % 4;
#pragma unroll 1
  for (int row = (blockIdx.z * kThreads / 4) + (threadIdx.x / 4); row < rows.count; row += gridDim.z * kThreads / 4) {
    const Turner turner(layer, layer.batch.positions[rows.first + row], layer.mixer.rope.interleaved);
    const Bf16* source = own_query(layer, rows.first + row) + layer.plain_size();
    Bf16* target = row_of(absorbed, own_line(layer, row), kAbsorbedSize) + kLatentSize;
    await_inputs();
    release_next_kernel();
    uint4 parts[2] = {load_vector(source, quarter), load_vector(source, quarter + 4)};
    turner.turn(parts[0], parts[1]);
    store_transposed(target, quarter, parts[0]);
    store_transposed(target, quarter + 4, parts[1]);
  }
}

// One more block than there are slabs turns the rest of the query.
__global__ __launch_bounds__(kThreads, kAbsorbBlocks) void absorb_kernel(const __grid_constant__ Layer layer,
                                                                         const Range rows, Bf16* absorbed,
                                                                         bool follows_gemm) {
  constexpr int kVectors = kKeyColumns / 8;
  constexpr int kGroupBytes = 32 * kKeyColumns * 2;
  const int lane = lane_index();
  const int plain = layer.plain_size();
  const SharedAddress slab = shared_base();
  const auto target = [&](int row) {
    return row_of(absorbed, own_line(layer, row), kAbsorbedSize) + (blockIdx.x * kKeyColumns);
  };
  if (follows_gemm) {
    release_next_kernel();
  }
  if (blockIdx.x == kKeySlabs) {
    return turn_queries(layer, rows, absorbed);
  }

  for (int line = threadIdx.x / kVectors; line < plain; line += kThreads / kVectors) {
    copy_async(slab + (line / 32 * kGroupBytes) + tile_offset<32>(line % 32, threadIdx.x % kVectors),
               own_weights(layer, weight_row(line)) + (blockIdx.x * kKeyColumns) + (threadIdx.x % kVectors * 8));
  }
  commit_copies();
  await_inputs();
  release_next_kernel();
  await_copies<0>();
  __syncthreads();

  // Warps that few rows would leave idle share the columns.
  const int sharers = rows.count <= 16 ? 4 : (rows.count <= 32 ? 2 : 1);
  for_own_rows(rows.count, sharers, [&](int upper, int lower) {
    uint4 queries[kMaxPlainGroups][2];
#pragma unroll
    for (int group = 0; group < kMaxPlainGroups; ++group) {
      const int vector = (group * 4) + (lane % 4);
      queries[group][0] = vector < plain / 8 ? load_vector(own_query(layer, rows.first + upper), vector) : uint4{};
      queries[group][1] = vector < plain / 8 ? load_vector(own_query(layer, rows.first + lower), vector) : uint4{};
    }
#pragma unroll 1
    for (int first = warp_index() % sharers * 4; first < kVectors; first += sharers * 4) {
      float sums[16] = {};
      const SharedAddress lines = slab + tile_offset<32>(lane, first);
#pragma unroll
      for (int group = 0; group < kMaxPlainGroups; ++group) {
        if (group * 32 < plain) {
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            const uint4 columns = load_matrices_transposed(tile_step<32>(lines, 0, n) + (group * kGroupBytes));
            mma(sums + (n * 4), first_operand(queries[group][0], queries[group][1]), columns.x, columns.y);
            mma(sums + (n * 4), second_operand(queries[group][0], queries[group][1]), columns.z, columns.w);
          }
        }
      }
      store_vector(target(upper), first + (lane % 4), pack_sums(sums, 0));
      store_vector(target(lower), first + (lane % 4), pack_sums(sums, 1));
    }
  });
}

__global__ __launch_bounds__(kThreads, kValueBlocks) void values_kernel(const __grid_constant__ Layer layer,
                                                                        const Range rows, const Bf16* attended) {
  constexpr int kGroups = kLatentSize / 32;
  release_next_kernel();
  const int lane = lane_index();
  const int first_value = blockIdx.x * kValueRows;
  const SharedAddress slab = shared_base();
  for (int line = threadIdx.x / kLatentVectors; line < kValueRows; line += kThreads / kLatentVectors) {
    const int vector = threadIdx.x % kLatentVectors;
    copy_async(slab + tile_offset<kValueRows>(line, vector),
               own_weights(layer, layer.plain_size() + first_value + weight_row(line)) + (vector * 8));
  }
  commit_copies();
  await_inputs();
  await_copies<0>();
  __syncthreads();

  const SharedAddress lines = slab + tile_offset<kValueRows>(lane % 8, lane / 8);
  for_own_rows(rows.count, 1, [&](int upper, int lower) {
    uint4 latents[kGroups][2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      latents[group][0] = load_vector(row_of(attended, own_line(layer, upper), kLatentSize), (group * 4) + (lane % 4));
      latents[group][1] = load_vector(row_of(attended, own_line(layer, lower), kLatentSize), (group * 4) + (lane % 4));
    }
    __syncwarp();  // keeps all of those loads ahead of the first product
    float sums[kValueRows / 2];
    zero(sums);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int n = 0; n < kValueRows / 8; ++n) {
        const uint4 columns = load_matrices(tile_step<kValueRows>(lines, n * 8, group * 4));
        mma(sums + (n * 4), first_operand(latents[group][0], latents[group][1]), columns.x, columns.y);
        mma(sums + (n * 4), second_operand(latents[group][0], latents[group][1]), columns.z, columns.w);
      }
    }
    const auto target = [&](int row) {
      return row_of(layer.outputs, own_line(layer, rows.first + row), layer.mixer.value_size) + first_value;
    };
    store_vector(target(upper), lane % 4, pack_sums(sums, 0));
    store_vector(target(lower), lane % 4, pack_sums(sums, 1));
  });
}

// Rows are divided among no more blocks than the card holds at once, since each fetches its slab again.
dim3 grid_for(const Queue& queue, const Layer& layer, int slabs, Range rows, int blocks_each) {
  const int heads = layer.mixer.query_heads;
  const int room = std::max(blocks_each * queue.multiprocessors() / (slabs * heads), 1);
  return dim3(slabs, heads, std::min(room, ceil_div(rows.count, kBlockRows)));
}

}  // namespace

void absorb_queries(Queue& queue, const Layer& layer, Range rows, Bf16* absorbed, bool follows_gemm) {
  const std::size_t slab_bytes = layer.plain_size() * kKeyColumns * sizeof(Bf16);
  launch<absorb_kernel>(
      queue, {grid_for(queue, layer, kKeySlabs + 1, rows, kAbsorbBlocks), kThreads, slab_bytes + kSharedSlack}, layer,
      rows, absorbed, follows_gemm);
}

void project_values(Queue& queue, const Layer& layer, Range rows, const Bf16* attended) {
  const dim3 grid = grid_for(queue, layer, layer.mixer.value_size / kValueRows, rows, kValueBlocks);
  launch<values_kernel>(queue, {grid, kThreads, (kValueRows * kLatentSize * sizeof(Bf16)) + kSharedSlack}, layer, rows,
                        attended);
}

}  // namespace moebius::cuda::latent
