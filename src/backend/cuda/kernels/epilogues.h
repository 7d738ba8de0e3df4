// The light work between two GEMMs that only some models need. It has kernels of its own, so that the GEMMs and
// attention are the same for all models. Each waits for the kernel before it, and releases the next at once.
#pragma once

#include <array>

#include "backend/cuda/queue.h"
#include "device/operands.h"

namespace moebius::cuda {

// Some columns of a row, all of whose numbers are multiples of 8.
struct RowPart {
  int columns = 0;
  const Bf16* bias = nullptr;  // [columns], or null
  Norm norm;                   // over all the columns, after the bias
  Range kept;
};

// A row of `inputs` starts with the parts, and the same row of `outputs` gets what is kept of them. The two may be
// the same if all is kept.
template <typename Input>
struct Finishing {
  const Input* inputs = nullptr;
  int input_stride = 0;
  Bf16* outputs = nullptr;
  int output_stride = 0;
  int rows = 0;
  std::array<RowPart, 3> parts;
};

// For Bf16 and float. If it is `exact`, a norm's sum has one order for any number of rows.
template <typename Input>
void finish_rows(Queue& queue, const Finishing<Input>& finishing, bool exact);

inline constexpr int kMostActivatedSplits = 4;

// A row of `products` is, for each split of their GEMM, gate, up and, if `scaled`, kMlpScaleColumns more.
struct Activation {
  const Bf16* products = nullptr;
  Bf16* outputs = nullptr;  // [rows][intermediate channels]: silu(gate) * up * sigmoid(scale)
  int rows = 0;
  int intermediate = 0;
  bool scaled = false;
  int splits = 1;
};

void activate(Queue& queue, const Activation& activation);

// Adds the down projections' biases, each times its routing weight. Must follow that GEMM directly.
struct ExpertBiases {
  Routed routed;
  int experts_per_token = 0;
  const Bf16* biases = nullptr;  // [expert][stride]
  int stride = 0;
  int hidden = 0;
  Bf16* terms = nullptr;  // [rows][experts_per_token][hidden]
};

void add_expert_biases(Queue& queue, const ExpertBiases& job);

}  // namespace moebius::cuda
