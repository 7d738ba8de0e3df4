// What every kernel benchmark runs on.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cuda/cuda_device.h"
#include "backend/cuda/stopwatch.h"
#include "base/bump_allocator.h"
#include "base/error.h"

namespace moebius::cuda {

inline constexpr int kLayers = 8;
inline constexpr int kMaxRows = 8192;

// One rank that has the whole card.
class Rank {
 public:
  Rank(const Dimensions& dimensions, std::size_t gibibytes)
      : arena_(watch_.zeros<std::byte>(gibibytes << 30U), gibibytes << 30U),
        memory_{dimensions, arena_, allocate_workspace(arena_.data(), dimensions, queue().multiprocessors())} {
    allocator_.reserve(memory_.workspace.bytes);
  }

  Queue& queue() { return watch_.queue(); }
  Ops& ops() { return *ops_; }
  [[nodiscard]] const Workspace& workspace() const { return memory_.workspace; }

  template <typename T>
  T* take(std::size_t count) {
    T* data = allocator_.take<T>(count);
    check(allocator_.used_bytes() <= arena_.size(), "the benchmark's operands fit its arena");
    return data;
  }
  template <typename T>
  T* put(const std::vector<T>& values) {
    T* data = take<T>(values.size());
    must(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, queue().stream()));
    must(cudaStreamSynchronize(queue().stream()));
    return data;
  }
  Bf16* random(int rows, int columns, float spread = 1.0F) {
    Bf16* data = take<Bf16>(std::size_t{1} * rows * columns);
    ops().fill(
        {.data = data, .rows = {0, rows}, .columns = {0, columns}, .seed = allocator_.used_bytes(), .spread = spread});
    return data;
  }

  // The first of `count` matrices, one after another.
  Matrix weights(const Format& format, int rows, int columns, int count = 1, bool by_columns = false) {
    constexpr float kSpread = 0.04F;
    if (!format.is_quantized()) {
      const auto [lines, length] = by_columns ? std::pair(columns, rows) : std::pair(rows, columns);
      return {random(count * lines, length, kSpread), lines, length, length};
    }
    const Packing packing = pack_matrix(format, rows, columns, by_columns ? columns : 0, by_columns);
    std::array<std::size_t, kPlanes> offsets{};
    std::ranges::transform(packing.bytes, offsets.begin(),
                           [&](std::size_t bytes) { return take<std::byte>(bytes * count) - arena_.data(); });
    const Packed packed = packing.at(arena_.data(), offsets);
    for (int i = 0; i < count; ++i) {
      ops().fill({.rows = {0, rows},
                  .columns = {0, columns},
                  .seed = offsets[0] + i,
                  .spread = kSpread,
                  .packed = packed_from(packed, 0, 0, i)});
    }
    return {.rows = rows, .columns = columns, .packed = packed};
  }

  // The time of one call. A card at its power limit slows by a tenth, so it rests from the previous case first.
  double microseconds(const std::function<void(int layer)>& call, int layers = kLayers) {
    std::this_thread::sleep_for(std::exchange(busy_, {}) * 4);
    const auto start = std::chrono::steady_clock::now();
    const double seconds = watch_.seconds([&] {
      for (int layer = 0; layer < layers; ++layer) {
        call(layer);
      }
    });
    busy_ = std::chrono::steady_clock::now() - start;
    return seconds * 1e6 / layers;
  }

 private:
  std::chrono::nanoseconds busy_ = std::chrono::milliseconds(100);  // with setting up
  Stopwatch watch_{has_hopper_code()};
  std::span<std::byte> arena_;
  RankMemory memory_;
  BumpAllocator allocator_{arena_.data(), 1024};
  std::unique_ptr<Ops> ops_ = make_ops(queue(), memory_);
};

}  // namespace moebius::cuda
