// The forward pass, for every back end and for any boundary between TP and EP layers.
#pragma once

#include "device/operands.h"
#include "layout/step_shape.h"
#include "runtime/rank_context.h"
#include "runtime/step_inputs.h"
#include "runtime/weights.h"

namespace moebius {

class Forward {
 public:
  explicit Forward(const RankContext& context);

  // Queues a step whose packed inputs are, or will be, at MemoryMap::plan. Only a step with chunks needs the
  // host's copy, `packed`. What any other calls depends on the shape alone, so it can be captured as a graph.
  void run(const StepShape& shape, std::byte* packed = nullptr) const;

 private:
  // Some layers in one layout, and the rows that go through them.
  struct Stage {
    Layout layout = Layout::kTp;
    Range layers;
    Batch batch;
    Hidden hidden;
    RowCounts rows_by_rank{};  // under EP
    std::int32_t* chosen_tokens = nullptr;
  };

  [[nodiscard]] const Bf16* given_scales(int layer, int first_kv_head) const;
  void run_layers(const StepShape& shape, const Stage& stage) const;
  [[nodiscard]] Branch mix(const Stage& stage, const MixerWeights& weights, int layer) const;
  [[nodiscard]] Routed route(const StepShape& shape, const Stage& stage, Router router, int layer) const;
  void run_experts(const Stage& stage, const LayerWeights& weights, const Routed& routed) const;
  // `branch` plus the output of the layer's MLP, if it has one.
  [[nodiscard]] Branch with_mlp(const Stage& stage, const LayerWeights& weights, const Branch& branch) const;
  // Adds a branch of the stage's own rows to their residual: under TP, that of every rank.
  void add(const Stage& stage, const Branch& branch, const Norm& norm) const;
  void compute_logits(const StepShape& shape, const StepInputs& inputs, const Hidden& hidden) const;

  RankContext context_;
  const ModelSpec& model_;
  const Capacity& capacity_;
  const MemoryMap& memory_;
  Ops& ops_;
  Exchange& exchange_;
  Weights weights_;
};

}  // namespace moebius
