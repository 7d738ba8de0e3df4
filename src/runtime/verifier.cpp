#include "runtime/verifier.h"

namespace moebius {

Verifier::Verifier(const RankContext& context, Backend& backend)
    : context_(context),
      on_device_(allocate_draft_inputs(context.at(context.deployment.memory.plan), context.deployment.capacity)),
      runs_(backend, context.deployment.capacity.slots),
      results_(backend, context.deployment.capacity.slots) {}

void Verifier::place(const StepShape& shape, int count) {
  const MemoryMap& memory = context_.deployment.memory;
  const StepInputs inputs =
      allocate_step_inputs(context_.at(memory.plan), shape, context_.deployment.capacity, context_.rank);
  verifying_ = {
      .runs = on_device_.runs,
      .results = on_device_.results,
      .count = count,
      .batches = {{{inputs.tp.positions, inputs.tp.written_states}, {inputs.ep.positions, inputs.ep.written_states}}},
      .tokens = inputs.tokens,
      .samples = inputs.samples,
      .last_tokens = context_.at<TokenId>(memory.last_tokens),
      .next_positions = context_.at<std::int32_t>(memory.next_positions)};
  context_.device.upload_in_pieces(on_device_.runs, runs_.data(), count * sizeof(DraftRun));
  context_.device.ops().place_drafts(verifying_);
}

void Verifier::accept() {
  context_.device.ops().accept_drafts(verifying_);
  context_.device.download(results_.data(), on_device_.results, verifying_.count * sizeof(Acceptance));
}

}  // namespace moebius
