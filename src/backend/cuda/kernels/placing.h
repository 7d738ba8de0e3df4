// The kernel that puts a trainer's weights in their places.
#pragma once

#include <span>

#include "backend/cuda/queue.h"
#include "device/weight_copy.h"

namespace moebius::cuda {

// Lowers `*fault` to the tag of any copy that meets a value out of range.
void place_weights(Queue& queue, std::span<const WeightCopy> copies, unsigned* fault);

}  // namespace moebius::cuda
