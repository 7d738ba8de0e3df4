// A layer's experts as a switch sees them: arrays of blocks, in which it knows no format.
#pragma once

#include <cstddef>
#include <vector>

#include "layout/sharding.h"

namespace moebius {

// [groups][ranks] blocks, of which a switch keeps one in each group. A block is one rank's slice of one plane of one of
// an expert's matrices. Planes that adjoin and have blocks of one size make one array.
struct ExpertArray {
  Role role = Role::kGate;  // it starts where this plane of this tensor does
  int plane = 0;
  int groups = 0;
  std::size_t block_bytes = 0;
};

// Empty for a dense layer.
std::vector<ExpertArray> expert_arrays(const ModelSpec& model, const Sharding& sharding, int layer);

// One plane of a tensor that has an entry for each slot. See layout/expert_slots.h.
struct SlotArray {
  Role role = Role::kGate;
  int plane = 0;
  std::size_t bytes = 0;   // of one slot on one rank, under TP
  bool is_divided = true;  // or else every rank has it whole, in both layouts
};

// All that moves with an expert.
std::vector<SlotArray> slot_arrays(const ModelSpec& model, const Sharding& sharding, int layer);

// What one rank sends of these layers' experts in a switch.
std::size_t expert_bytes_sent(const ModelSpec& model, const Sharding& sharding, Range layers);

}  // namespace moebius
