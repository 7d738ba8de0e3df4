// Which of a step's rows take which form of latent attention, and how that work is cut into passes that fit.
#pragma once

#include <vector>

#include "backend/cuda/kernels/latent/latent.h"

namespace moebius::cuda::latent {

class Plan {
 public:
  Plan(const Mixer& mixer, const Batch& batch, int multiprocessors, bool may_expand);

  // The decode rows, and the rest of those that are not expanded. None is, unless the host knows the chunks.
  [[nodiscard]] const std::vector<Run>& absorbed() const { return absorbed_; }
  [[nodiscard]] std::vector<Run> cut(const Run& run, int most_rows) const;
  // The most tokens that any row has, for a run of chunks.
  [[nodiscard]] int longest_context(const Run& run) const;

  [[nodiscard]] std::vector<Pass> expanded(int most_tokens) const;

 private:
  void absorb(int chunk, Range rows);

  const Batch& batch_;
  std::vector<Run> absorbed_;
  std::vector<Range> expanded_;  // each starts a chunk
};

}  // namespace moebius::cuda::latent
