// A rank's linear layers, which pick their own kernels.
#pragma once

#include <span>

#include "backend/cuda/gemm_rules.h"
#include "backend/cuda/queue.h"
#include "backend/cuda/rank_memory.h"

namespace moebius::cuda {

inline constexpr int kMaxSplits = 8;

class Linears {
 public:
  Linears(Queue& queue, const RankMemory& memory) : queue_(queue), memory_(memory) {}

  [[nodiscard]] Queue& queue() const { return queue_; }
  [[nodiscard]] const RankMemory& memory() const { return memory_; }

  void check_rows(int rows) const;

  // Free from the end of one block until the next one's last GEMM.
  [[nodiscard]] std::span<Bf16> all_terms() const;

  // Takes the shape from the weights, whose products lie side by side. Neighbours in one format share a GEMM.
  // `scratch` may take the inputs as FP8, or the weights as BF16, if they fit. Nothing is cut by depth, since the parts
  // would each be rounded to BF16, and keys and values are to be rounded only once.
  void run(const Gemm& whole, std::span<Bf16> scratch) const;

  // For matrices in one format, which may be cut by depth. Returns the number of parts.
  [[nodiscard]] int run_split(const Gemm& gemm, std::span<Bf16> scratch, int max_splits) const;

  // A mixer's last step. `scratch` is as above, and lies apart from the inputs and the terms. If
  // output_takes_fp8(), the mixer may have left the last `narrowed_rows` there itself.
  [[nodiscard]] Branch project_output(const Bf16* inputs, int rows, const Matrix& output, std::span<Bf16> scratch,
                                      const Bf16* bias = nullptr, int narrowed_rows = 0) const;
  [[nodiscard]] bool output_takes_fp8(int rows, const Matrix& output, std::span<Bf16> scratch) const;

 private:
  [[nodiscard]] GemmChoice choose(const LinearShape& shape) const;
  [[nodiscard]] GemmChoice choose_output(int rows, const Matrix& output, std::span<Bf16> scratch) const;
  void run_as(const GemmChoice& choice, Gemm gemm, std::span<Bf16> scratch, int narrowed_rows = 0) const;

  Queue& queue_;
  const RankMemory& memory_;
};

}  // namespace moebius::cuda
