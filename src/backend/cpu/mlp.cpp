// The MLP that every token takes.
#include <algorithm>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/project.h"
#include "backend/cpu/rows.h"
#include "base/error.h"
#include "device/exact.h"

namespace moebius::cpu {
namespace {

// Fills Workspace::mlp_activations.
void activate_mlp(Rank& rank, const Bf16* inputs, int rows, const MlpWeights& weights) {
  const int blocks = ceil_div(rows, kBlockRows);
  for_each_piece(rank, blocks, weights.gate.rows, 32, [&](int block, Range intermediate, const Scratch& scratch) {
    const Range part = even_part(rows, blocks, block);
    const FloatRows x = pack_rows(inputs, part, weights.gate, scratch);
    const FloatRows gate{scratch.outputs, part.count, intermediate.count};
    const FloatRows up{gate[part.count], part.count, intermediate.count};
    multiply(x, some_rows(weights.gate, intermediate), gate, scratch);
    if (kernels().packer_for(weights.up) != kernels().packer_for(weights.gate)) {
      pack_rows(inputs, part, weights.up, scratch);
    }
    multiply(x, some_rows(weights.up, intermediate), up, scratch);
    for (int i = 0; i < part.count; ++i) {
      kernels().activate(gate[i], up[i], intermediate.count, gate[i]);
      narrow(std::span(gate[i], intermediate.count),
             row_of(rank.workspace.mlp_activations, part.first + i, weights.gate.rows) + intermediate.first);
    }
  });
}

}  // namespace

Branch CpuOps::mlp(const Bf16* inputs, int rows, const MlpWeights& weights) {
  const Dimensions& dimensions = rank_.dimensions;
  const Workspace& workspace = rank_.workspace;
  check(rows <= workspace.max_rows && weights.gate.rows <= std::max(dimensions.tp_mlp_width, dimensions.ep_mlp_width),
        "an MLP is no larger than the workspace was sized for");
  if (weights.scale.rows == 0) {
    std::fill_n(workspace.mlp_scales, rows, 1.0F);
  } else {
    project(rank_, inputs, rows, weights.scale, 1, [&](int row, int /*column*/, std::span<const float> logit) {
      workspace.mlp_scales[row] = sigmoid(logit[0]);
    });
  }
  activate_mlp(rank_, inputs, rows, weights);
  const Bf16* activations = all_columns(weights.join, workspace.mlp_activations, rows);
  project(rank_, activations, rows, weights.down, 32, [&](int row, int column, std::span<float> values) {
    multiply_by(workspace.mlp_scales[row], values);
    narrow(values, row_of(workspace.mlp_terms, row, weights.down.rows) + column);
  });
  return {.terms = workspace.mlp_terms};
}

}  // namespace moebius::cpu
