#include "backend/cuda/stopwatch.h"

#include <algorithm>
#include <array>

#include "backend/cuda/gemm_rules.h"
#include "backend/cuda/graph.h"
#include "backend/cuda/kernels/memory.h"

namespace moebius::cuda {

Stopwatch::Stopwatch(bool hopper) : queue_(card_.stream(), {card_.multiprocessors(), hopper}) { load_kernels(0); }

void* Stopwatch::allocate(std::size_t bytes) {
  void* memory = nullptr;
  must(cudaMalloc(&memory, bytes));
  memory_.emplace_back(memory, cudaFree);
  must(cudaMemsetAsync(memory, 0, bytes, queue_.stream()));
  return memory;
}

Bf16* Stopwatch::random(int rows, int columns, float spread) {
  Bf16* data = zeros<Bf16>(std::size_t{1} * rows * columns);
  fill_dummy(queue_,
             {.data = data, .rows = {0, rows}, .columns = {0, columns}, .seed = memory_.size(), .spread = spread});
  return data;
}

double Stopwatch::seconds(const std::function<void()>& work) {
  const std::unique_ptr<Graph> graph = capture_graph(queue_, work);
  return median_seconds([&] { graph->launch(); });
}

double Stopwatch::median_seconds(const std::function<void()>& work) {
  constexpr int kReplays = 7;
  std::vector<Owned<cudaEvent_t>> marks;
  for (int i = 0; i <= kReplays; ++i) {
    work();
    must(cudaEventRecord(marks.emplace_back(create_event()).get(), queue_.stream()));
  }
  must(cudaStreamSynchronize(queue_.stream()));
  std::array<double, kReplays> times{};
  for (int i = 0; i < kReplays; ++i) {
    times[i] = seconds_between(marks[i].get(), marks[i + 1].get());
  }
  std::ranges::sort(times);
  return times[kReplays / 2];
}

Ceilings Stopwatch::measure_ceilings() {
  constexpr int kSide = 8192;
  constexpr int kMatrices = 32;
  constexpr std::size_t kElements = std::size_t{kSide} * kSide;
  Bf16* matrices = random(kMatrices * kSide, kSide);
  const double reading = seconds([&] { read_through(queue_, matrices, kMatrices * kElements * sizeof(Bf16)); });

  const Gemm gemm{.weights = {Matrix{matrices, kSide, kSide, kSide}},
                  .features = kSide,
                  .depth = kSide,
                  .inputs = matrices + kElements,
                  .rows = kSide,
                  .outputs = matrices + (2 * kElements),
                  .counter = zeros<unsigned>(1)};
  const double multiplying = seconds([&] { run_gemm(queue_, gemm, choose_linear(queue_, {kSide, kSide, kSide})); });

  // Not from a graph, where a copy is a fifth slower.
  constexpr std::size_t kHalf = kMatrices / 2 * kElements;
  const double copying = median_seconds([&] {
    must(cudaMemcpyAsync(matrices + kHalf, matrices, kHalf * sizeof(Bf16), cudaMemcpyDeviceToDevice, queue_.stream()));
  });
  return {.read_bytes_per_second = kMatrices * kElements * sizeof(Bf16) / reading,
          .flops_per_second = 2.0 * kSide * kElements / multiplying,
          .copy_bytes_per_second = 2.0 * kHalf * sizeof(Bf16) / copying};
}

}  // namespace moebius::cuda
