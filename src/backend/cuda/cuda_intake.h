// Weights that come in a card's memory: this process's, or another's by CUDA IPC.
#pragma once

#include <memory>

#include "backend/cuda/partition.h"
#include "backend/cuda/queue.h"
#include "device/intake.h"

namespace moebius::cuda {

// Both must outlive it.
std::unique_ptr<Intake> make_intake(const Partition& partition, Queue& queue);

}  // namespace moebius::cuda
