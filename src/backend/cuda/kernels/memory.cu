#include <algorithm>

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/memory.h"
#include "device/dummy_values.h"

namespace moebius::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void copy_kernel(std::uint32_t* target, const std::uint32_t* source, int words) {
  if (const int i = (blockIdx.x * kThreads) + threadIdx.x; i < words) {
    target[i] = source[i];
  }
}

__global__ void table_kernel(std::int32_t* table, const TableWrite* writes, int count) {
  if (const int i = (blockIdx.x * kThreads) + threadIdx.x; i < count) {
    table[writes[i].index] = writes[i].value;
  }
}

__global__ void fill_kernel(const DummyFill fill) {
  Bf16* row = row_of(fill.data, blockIdx.x, fill.columns.count);
  for (int column = threadIdx.x; column < fill.columns.count; column += kThreads) {
    row[column] = dummy_value(fill, fill.rows.first + blockIdx.x, fill.columns.first + column);
  }
}

// A block for each band, and a lane for each of its rows.
__global__ void fill_packed_kernel(const DummyFill fill) {
  const int row = (blockIdx.x * kBand) + lane_index();
  for (int column = warp_index() * kBand; row < fill.rows.count && column < fill.columns.count;
       column += kThreads / 32 * kBand) {
    fill_packed(fill, row, column);
  }
}

constexpr int kReadVectors = 8;

__global__ void read_kernel(uint4* data) {
  const uint4* mine = row_of(data, blockIdx.x, kReadVectors * kThreads) + threadIdx.x;
  std::uint32_t all = ~0U;
#pragma unroll
  for (int i = 0; i < kReadVectors; ++i) {
    const uint4 vector = __ldcs(mine + (i * kThreads));
    all &= vector.x & vector.y & vector.z & vector.w;
  }
  if (all == ~0U) {  // rewrites what is there, so that the loads are needed
    const_cast<uint4*>(mine)->x = all;
  }
}

Launch alone(int blocks) { return {.grid = blocks, .threads = kThreads, .alone = true}; }

}  // namespace

void copy_words(Queue& queue, void* target, const void* source, std::size_t bytes) {
  const int words = static_cast<int>(bytes / 4);
  launch<copy_kernel>(queue, alone(ceil_div(words, kThreads)), static_cast<std::uint32_t*>(target),
                      static_cast<const std::uint32_t*>(source), words);
}

void write_table(Queue& queue, std::int32_t* table, const TableWrite* writes, int count) {
  launch<table_kernel>(queue, alone(ceil_div(count, kThreads)), table, writes, count);
}

void fill_dummy(Queue& queue, const DummyFill& fill) {
  if (fill.packed.format.is_quantized()) {
    launch<fill_packed_kernel>(queue, alone(ceil_div(fill.rows.count, kBand)), fill);
  } else {
    launch<fill_kernel>(queue, alone(fill.rows.count), fill);
  }
}

void read_through(Queue& queue, void* data, std::size_t bytes) {
  launch<read_kernel>(queue, alone(bytes / (kReadVectors * kThreads * sizeof(uint4))), static_cast<uint4*>(data));
}

}  // namespace moebius::cuda
