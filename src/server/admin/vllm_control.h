// The routes by which a trainer steers the engine, as vLLM has them. docs/weight-transfer.md describes them.
#pragma once

#include "server/routes.h"

namespace moebius {

// Each answers as those of trainer_control.h do. Parameters come in the query.
void pause_scheduling(const Call& call);
void go_to_sleep(const Call& call);
void wake_up(const Call& call);
void reset_prefix_cache(const Call& call);
// For the caches of images and sound, which this server does not have.
void reset_nothing(const Call& call);

void start_weight_update(const Call& call);
void finish_weight_update(const Call& call);

}  // namespace moebius
