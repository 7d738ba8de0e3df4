// The flags that only a server's routes for trainers read.
#pragma once

#include <optional>

namespace moebius {

struct TrainerOptions {
  bool announced = false;              // only reported: slime requires /server_info to repeat the flag that it expects
  bool keeps_weights = false;          // on the host, unless a release says otherwise
  std::optional<bool> splits_tensors;  // how vLLM's trainers pack: see network/broadcast_plan.h
};

}  // namespace moebius
