#include <algorithm>

#include "backend/cuda/kernels/epilogues.h"
#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/norm.cuh"
#include "base/error.h"

namespace moebius::cuda {
namespace {

constexpr int kVectorThreads = 256;
constexpr int kFinishThreads = 1024;

__device__ Floats load_floats(const Bf16* row, int vector) { return Floats::of(load_vector(row, vector)); }
__device__ Floats load_floats(const float* row, int vector) { return Floats::load(row, vector); }

// Blocks for each row and part, which share out what is kept of it.
template <typename Input>
__global__ __launch_bounds__(kFinishThreads) void finish_kernel(const __grid_constant__ Finishing<Input> finishing) {
  release_next_kernel();
  const RowPart& part = finishing.parts[blockIdx.y];
  const Input* inputs = row_of(finishing.inputs, blockIdx.x, finishing.input_stride);
  Bf16* outputs = row_of(finishing.outputs, blockIdx.x, finishing.output_stride);
  for (int before = 0; before < blockIdx.y; ++before) {
    inputs += finishing.parts[before].columns;
    outputs += finishing.parts[before].kept.count;
  }
  const int first = (blockIdx.z * blockDim.x) + threadIdx.x;
  if (part.bias != nullptr && threadIdx.x * 64 < part.columns) {
    prefetch_line(part.bias + (threadIdx.x * 64));
  }
  if (part.norm.weight != nullptr) {
    prefetch_norm(part.norm, part.columns);
  }
  const auto weights_of = [&](int i) {
    return part.norm.weight != nullptr && i < part.kept.count / 8
               ? load_vector(part.norm.weight, (part.kept.first / 8) + i)
               : uint4{};
  };
  uint4 weights = weights_of(first);
  await_inputs();

  const auto biased = [&](int vector) {
    const uint4 bias = part.bias != nullptr ? load_vector(part.bias, vector) : uint4{};
    Floats x = load_floats(inputs, vector);
    x.add(Floats::of(bias));
    return x;
  };
  float scale = 1.0F;
  if (part.norm.weight != nullptr) {
    float squares = 0.0F;
    for (int vector = threadIdx.x; vector < part.columns / 8; vector += blockDim.x) {
      squares += biased(vector).sum_of_squares();
    }
    scale = rsqrtf((reduce_block(squares, 0.0F, Sum{}) / part.columns) + part.norm.epsilon);
  }
  const int step = gridDim.z * blockDim.x;
  for (int i = first; i < part.kept.count / 8; i += step) {
    Floats x = biased((part.kept.first / 8) + i);
    if (part.norm.weight != nullptr) {
      x = x.times(Floats::of(weights).plus(part.norm.offset), scale);
    }
    weights = weights_of(i + step);
    store_vector(outputs, i, x.packed());
  }
}

// A thread for each vector of the outputs. Splits take registers that many rows cannot spare.
template <bool kSplit>
__global__ __launch_bounds__(kVectorThreads, kSplit ? 1 : 8) void activate_kernel(const Activation activation) {
  release_next_kernel();
  const int vectors = activation.intermediate / 8;
  const int vector = (blockIdx.y * blockDim.x) + threadIdx.x;
  const int width = (2 * activation.intermediate) + (activation.scaled ? kMlpScaleColumns : 0);
  const Bf16* products = row_of(activation.products, blockIdx.x * activation.splits, width);
  const unsigned splits = (1U << activation.splits) - 1;
  await_inputs();
  if (vector >= vectors) {
    return;
  }
  using Terms = TermVectors<kSplit ? kMostActivatedSplits : 1>;
  const Terms gates(products, splits, width, vector);
  const Terms ups(products, splits, width, vectors + vector);
  const Terms logits(products, activation.scaled ? splits : 0, width, 2 * vectors);
  Floats x = gates.sum();
  const Floats up = ups.sum();
  const float scale = activation.scaled ? fast_sigmoid(logits.sum().at[0]) : 1.0F;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x.at[i] = swiglu(x.at[i], up.at[i]) * scale;
  }
  store_vector(row_of(activation.outputs, blockIdx.x, activation.intermediate), vector, x.packed());
}

Launch thread_a_vector(int rows, int columns) {
  const int blocks = ceil_div(columns / 8, kVectorThreads);
  return {dim3(rows, blocks), round_up(ceil_div(columns / 8, blocks), 32)};
}

// A block for each row, which adds all of its experts' biases to its first term. The choices are complete by the time
// that the down projection releases this.
__global__ __launch_bounds__(kMaxRowThreads) void bias_kernel(const ExpertBiases job) {
  constexpr int kAtOnce = 4;
  release_next_kernel();
  const int pair = (blockIdx.x * job.experts_per_token) + lane_index();
  const int expert = lane_index() < job.experts_per_token ? __ldcg(job.routed.experts + pair) : -1;
  const float weight = expert >= 0 ? __ldcg(job.routed.weights + pair) : 0.0F;
  const unsigned present = __ballot_sync(kAllLanes, expert >= 0);
  if (present == 0) {
    await_inputs();
    return;
  }
  Bf16* term = row_of(job.terms, (blockIdx.x * job.experts_per_token) + __ffs(present) - 1, job.hidden);
  for (int first = 0; first < job.hidden / 8; first += blockDim.x) {
    const int vector = first + threadIdx.x;
    const bool exists = vector < job.hidden / 8;
    Floats sum;
    for (int choice = 0; choice < job.experts_per_token; choice += kAtOnce) {
      uint4 biases[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int chosen = __shfl_sync(kAllLanes, expert, choice + i);
        biases[i] = exists && chosen >= 0 ? load_vector(row_of(job.biases, chosen, job.stride), vector) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        sum.add(Floats::of(biases[i]), __shfl_sync(kAllLanes, weight, choice + i));
      }
    }
    await_inputs();
    if (exists) {
      sum.add(Floats::of(load_vector(term, vector)));
      store_vector(term, vector, sum.packed());
    }
  }
}

}  // namespace

template <typename Input>
void finish_rows(Queue& queue, const Finishing<Input>& finishing, bool exact) {
  const auto parts = std::count_if(finishing.parts.begin(), finishing.parts.end(),
                                   [](const RowPart& part) { return part.columns > 0; });
  // Few rows are done soonest with a thread for each vector. A norm keeps a part in one block.
  const RowPart& widest = finishing.parts[0];
  const bool few = finishing.rows <= queue.multiprocessors() / 2;
  const bool normed =
      std::ranges::any_of(finishing.parts, [](const RowPart& part) { return part.norm.weight != nullptr; });
  const int threads = few && normed && !exact ? std::min(round_up(widest.columns / 8, 32), kFinishThreads)
                                              : row_threads(widest.columns);
  const int blocks = few && !normed ? ceil_div(widest.kept.count / 8, threads) : 1;
  launch<finish_kernel<Input>>(queue, {dim3(finishing.rows, parts, blocks), threads}, finishing);
}
template void finish_rows(Queue&, const Finishing<Bf16>&, bool);
template void finish_rows(Queue&, const Finishing<float>&, bool);

void activate(Queue& queue, const Activation& activation) {
  check(activation.splits <= kMostActivatedSplits, "a thread holds all splits at once");
  const Launch shape = thread_a_vector(activation.rows, activation.intermediate);
  if (activation.splits > 1) {
    launch<activate_kernel<true>>(queue, shape, activation);
  } else {
    launch<activate_kernel<false>>(queue, shape, activation);
  }
}

void add_expert_biases(Queue& queue, const ExpertBiases& job) {
  launch<bias_kernel>(queue, {job.routed.rows, row_threads(job.hidden)}, job);
}

}  // namespace moebius::cuda
