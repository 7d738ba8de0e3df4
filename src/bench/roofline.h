// The least time that a step could take: for each operation its bytes over the read rate, or its arithmetic over the
// product rate, whichever is more. Only weights, KV and states count as bytes, once for each rank that needs a copy.
#pragma once

#include "base/kv_format.h"
#include "device/backend.h"
#include "layout/layout.h"
#include "model/spec.h"

namespace moebius {

struct StepWork {
  int requests = 0;
  int new_tokens = 0;          // of each request; only its last needs logits
  double cached_tokens = 0.0;  // of each, before those
  double experts_used = 0.0;   // in a layer, on average over all layers
  KvFormat kv_format = KvFormat::kBf16;
  double drafts = 0.0;  // of each, which need logits too but read no KV again
};

double roofline_seconds(const ModelSpec& model, int ranks, Layout layout, const StepWork& work,
                        const Ceilings& ceilings);

}  // namespace moebius
