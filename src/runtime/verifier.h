// A rank's part in the verifications of one step in flight: what it queues before and after the forward pass.
#pragma once

#include <span>

#include "device/verifying.h"
#include "runtime/host_array.h"
#include "runtime/rank_context.h"
#include "runtime/step_inputs.h"

namespace moebius {

class Verifier {
 public:
  // Only if the deployment has drafts.
  Verifier(const RankContext& context, Backend& backend);

  // For StepPacker::pack_drafts.
  [[nodiscard]] DraftRun* runs() const { return runs_.data(); }
  // Once the step's inputs are on their way.
  void place(const StepShape& shape, int count);
  void accept();
  // They are there when the step is done, and the same on every rank.
  [[nodiscard]] std::span<const Acceptance> results() const {
    return {results_.data(), std::size_t{1} * verifying_.count};
  }

 private:
  RankContext context_;
  DraftInputs on_device_;
  HostArray<DraftRun> runs_;
  HostArray<Acceptance> results_;
  Verifying verifying_;
};

}  // namespace moebius
