// A stream's work, recorded as a CUDA graph.
#pragma once

#include <functional>
#include <memory>

#include "backend/cuda/queue.h"
#include "device/device.h"

namespace moebius::cuda {

// Records what `work` queues there, without running it. The queue must outlive the graph.
std::unique_ptr<Graph> capture_graph(Queue& queue, const std::function<void()>& work);

}  // namespace moebius::cuda
