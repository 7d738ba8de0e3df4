// Times a layer's exchanges alone, with no arithmetic between them.
#pragma once

#include <span>
#include <vector>

#include "device/backend.h"
#include "model/spec.h"

namespace moebius {

struct ExchangeTiming {
  int tokens = 0;                   // on all ranks together
  double all_reduce_seconds = 0.0;  // TP makes two in a layer
  double all_to_all_seconds = 0.0;  // EP's dispatch and combine together, with even routing
};

// At the model's hidden size and with its routing. It starts the back end, which is of no use afterwards.
std::vector<ExchangeTiming> time_exchanges(Backend& backend, const ModelSpec& model, std::span<const int> token_counts);

// What the same would take on eight H200s with NVLink, at Qwen3-235B-A22B's shape, by the published times of other
// engines' kernels.
ExchangeTiming published_exchanges(int tokens);

}  // namespace moebius
