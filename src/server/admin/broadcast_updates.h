// The routes by which a trainer sends weights over NCCL. docs/weight-transfer.md describes them.
#pragma once

#include "server/routes.h"

namespace moebius {

// SGLang's.
void init_weights_update_group(const Call& call);
void update_weights_from_distributed(const Call& call);
void destroy_weights_update_group(const Call& call);

// vLLM's.
void init_weight_transfer_engine(const Call& call);
void update_weights(const Call& call);
void shutdown_weight_transfer_engine(const Call& call);

}  // namespace moebius
