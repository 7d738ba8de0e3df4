// Choosing tokens from logits.
#pragma once

#include "backend/cuda/queue.h"
#include "backend/cuda_memory/scratch.h"
#include "device/operands.h"

namespace moebius::cuda {

// `logits` is [samples][stride], and the first `vocabulary` of each row count. `surveys` is [samples][kSurveySlices].
void sample(Queue& queue, float* logits, int stride, int vocabulary, const SampleBatch& samples, Survey* surveys,
            bool exact);

}  // namespace moebius::cuda
