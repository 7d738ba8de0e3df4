#include <algorithm>

#include "backend/cuda/kernels/epilogues.h"
#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/norm.cuh"

namespace moebius::cuda {
namespace {

constexpr int kActivateThreads = 256;

__device__ Floats load_floats(const Bf16* row, int vector) { return Floats::of(load_vector(row, vector)); }
__device__ Floats load_floats(const float* row, int vector) { return Floats::load(row, vector); }

// A block for each row and part.
template <typename Input>
__global__ __launch_bounds__(kMaxRowThreads) void finish_kernel(const __grid_constant__ Finishing<Input> finishing) {
  release_next_kernel();
  const RowPart& part = finishing.parts[blockIdx.y];
  const Input* inputs = row_of(finishing.inputs, blockIdx.x, finishing.input_stride);
  Bf16* outputs = row_of(finishing.outputs, blockIdx.x, finishing.output_stride);
  for (int before = 0; before < blockIdx.y; ++before) {
    inputs += finishing.parts[before].columns;
    outputs += finishing.parts[before].kept.count;
  }
  if (part.bias != nullptr && threadIdx.x * 64 < part.columns) {
    prefetch_line(part.bias + (threadIdx.x * 64));
  }
  if (part.norm.weight != nullptr) {
    prefetch_norm(part.norm, part.columns);
  }
  await_inputs();

  const auto biased = [&](int vector) {
    Floats x = load_floats(inputs, vector);
    if (part.bias != nullptr) {
      x.add(Floats::of(load_vector(part.bias, vector)));
    }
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
  for (int i = threadIdx.x; i < part.kept.count / 8; i += blockDim.x) {
    const int vector = (part.kept.first / 8) + i;
    Floats x = biased(vector);
    if (part.norm.weight != nullptr) {
      x = x.times(Floats::of(load_vector(part.norm.weight, vector)).plus(part.norm.offset), scale);
    }
    store_vector(outputs, i, x.packed());
  }
}

// A thread for each vector of the outputs.
__global__ __launch_bounds__(kActivateThreads) void activate_kernel(const Activation activation) {
  release_next_kernel();
  const int vectors = activation.intermediate / 8;
  const int vector = (blockIdx.y * blockDim.x) + threadIdx.x;
  const Bf16* products = row_of(activation.products, blockIdx.x,
                                (2 * activation.intermediate) + (activation.scaled ? kMlpScaleColumns : 0));
  await_inputs();
  if (vector >= vectors) {
    return;
  }
  Floats x = Floats::of(load_vector(products, vector));
  const Floats up = Floats::of(load_vector(products, vectors + vector));
  const float scale = activation.scaled ? 1.0F / (1.0F + __expf(-low_of(load_vector(products, 2 * vectors).x))) : 1.0F;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x.at[i] = swiglu(x.at[i], up.at[i]) * scale;
  }
  store_vector(row_of(activation.outputs, blockIdx.x, activation.intermediate), vector, x.packed());
}

__global__ __launch_bounds__(kMaxRowThreads) void sum_kernel(const Branch first, const Branch second, int hidden,
                                                             Bf16* sums) {
  release_next_kernel();
  await_inputs();
  const int row = blockIdx.x;
  const unsigned first_present = terms_present(first, row);
  const unsigned second_present = terms_present(second, row);
  for (int vector = threadIdx.x; vector < hidden / 8; vector += blockDim.x) {
    Floats sum = sum_terms(first, first_present, row, hidden, vector);
    sum.add(sum_terms(second, second_present, row, hidden, vector));
    store_vector(row_of(sums, row, hidden), vector, sum.packed());
  }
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
void finish_rows(Queue& queue, const Finishing<Input>& finishing) {
  const auto parts = std::count_if(finishing.parts.begin(), finishing.parts.end(),
                                   [](const RowPart& part) { return part.columns > 0; });
  launch<finish_kernel<Input>>(queue, {dim3(finishing.rows, parts), row_threads(finishing.parts[0].columns)},
                               finishing);
}
template void finish_rows(Queue&, const Finishing<Bf16>&);
template void finish_rows(Queue&, const Finishing<float>&);

void activate(Queue& queue, const Activation& activation) {
  const int vectors = activation.intermediate / 8;
  const int blocks = ceil_div(vectors, kActivateThreads);
  launch<activate_kernel>(queue, {dim3(activation.rows, blocks), round_up(ceil_div(vectors, blocks), 32)}, activation);
}

void add_expert_biases(Queue& queue, const ExpertBiases& job) {
  launch<bias_kernel>(queue, {job.routed.rows, row_threads(job.hidden)}, job);
}

void sum_branches(Queue& queue, const Branch& first, const Branch& second, int rows, int hidden, Bf16* sums) {
  launch<sum_kernel>(queue, {rows, row_threads(hidden)}, first, second, hidden, sums);
}

}  // namespace moebius::cuda
