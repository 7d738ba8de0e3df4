// The routes by which a trainer steers the engine, as SGLang has them. docs/rl.md describes them.
#pragma once

#include "server/routes.h"

namespace moebius {

// Each answers {"success", "message"} once the engine has obeyed or refused.
void pause_generation(const Call& call);
void continue_generation(const Call& call);
void abort_request(const Call& call);
void flush_cache(const Call& call);
void update_weights_from_disk(const Call& call);
void update_weights_from_tensor(const Call& call);
void begin_weight_update(const Call& call);
void end_weight_update(const Call& call);
void release_memory_occupation(const Call& call);
void resume_memory_occupation(const Call& call);

// For SGLang's other ways of changing weights.
void refuse_other_updates(const Call& call);

}  // namespace moebius
