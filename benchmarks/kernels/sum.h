// The sum that ends an expert block, by itself. In the engine it is part of the next norm or exchange.
#pragma once

#include "backend/cuda/queue.h"
#include "device/operands.h"

namespace moebius::cuda {

void sum_branch(Queue& queue, const Branch& branch, int rows, int hidden, Bf16* sums);

}  // namespace moebius::cuda
