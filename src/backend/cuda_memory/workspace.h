// The scratch and exchange buffers at the start of every arena.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "backend/cuda_memory/attention_buffers.h"
#include "backend/cuda_memory/delta_buffers.h"
#include "backend/cuda_memory/latent_buffers.h"
#include "backend/cuda_memory/scratch.h"
#include "device/dimensions.h"

namespace moebius::cuda {

struct Workspace {
  Signals* signals = nullptr;
  // Exchanges take turns at these. A rank can be one exchange ahead of a peer, but never two.
  std::array<Bf16*, 2> inboxes{};
  std::int32_t* arriving_experts = nullptr;
  float* arriving_weights = nullptr;
  std::int32_t* sent = nullptr;

  unsigned* tile_counter = nullptr;

  // These overlap, because one mixer runs at a time. So none may count on what it left in its buffers.
  AttentionBuffers attention;
  LatentBuffers latent;
  DeltaBuffers delta;

  float* router_logits = nullptr;
  std::int32_t* choices = nullptr;
  float* routing_weights = nullptr;
  Groups groups;
  std::int32_t* group_counters = nullptr;
  Bf16* activations = nullptr;

  // An MLP's stages take turns at these: gate and up, their activations, and the down projection's terms.
  std::array<Bf16*, 2> mlp_stages{};
  std::size_t mlp_elements = 0;  // of the first

  std::span<Bf16> mlp_narrowed;  // the FP8 inputs of either of its GEMMs

  Bf16* terms = nullptr;  // the Branch of attention or experts; before that, their first GEMM's FP8 inputs
  int term_rows = 0;

  Survey* surveys = nullptr;
  std::byte* exact = nullptr;  // where exact mode's own buffers start

  std::size_t bytes = 0;
};

// With a null `base` only the sizes mean anything. Throws if the kernels cannot run a model of these dimensions.
Workspace allocate_workspace(std::byte* base, const Dimensions& dimensions, int multiprocessors);

}  // namespace moebius::cuda
