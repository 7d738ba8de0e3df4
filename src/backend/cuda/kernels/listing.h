// Lists of tokens from rows of logits that have been sampled.
#pragma once

#include <span>

#include "backend/cuda/queue.h"
#include "base/token_lists.h"

namespace moebius::cuda {

// `logits` is as for sample(). `rows` and `entries` are in mapped host memory.
void list_tokens(Queue& queue, const float* logits, int stride, int vocabulary, const TokenLogprob* chosen,
                 std::span<const ListedRow> rows, TokenLogprob* entries);

}  // namespace moebius::cuda
