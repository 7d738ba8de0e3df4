// What a step with drafts runs beside the usual kernels.
#pragma once

#include "backend/cuda/queue.h"
#include "device/verifying.h"

namespace moebius::cuda {

struct Attention;
struct DeltaRule;

void place_drafts(Queue& queue, const Verifying& verifying);
void accept_drafts(Queue& queue, const Verifying& verifying);

// Before attend(): caches the keys and values that drafts see of their own step, so that each can run as a decode.
void cache_before_drafts(Queue& queue, const Attention& attention);

// In place of decode_delta. See DeltaWeights::draft_inputs and Ops::commit_drafts.
void decode_delta_drafts(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs);
void commit_delta_drafts(Queue& queue, const DeltaRule& rule, std::byte* draft_inputs);

}  // namespace moebius::cuda
