#include <algorithm>
#include <array>
#include <cstddef>

#include "backend/cuda/kernels/delta/delta.h"
#include "backend/cuda/kernels/drafts.h"
#include "backend/cuda/kernels/exact/mixers.h"
#include "backend/cuda/mixers.h"
#include "device/exact.h"

namespace moebius::cuda {
namespace {

// Whether the two are one taller matrix.
bool lies_below(const Matrix& upper, const Matrix& lower) {
  if (upper.packed.format != lower.packed.format) {
    return false;
  }
  if (!upper.is_quantized()) {
    return lower.stride == upper.stride && lower.data == upper.data + (std::ptrdiff_t{1} * upper.rows * upper.stride);
  }
  const Packed next = packed_from(upper.packed, upper.rows, 0);
  return std::ranges::all_of(std::array{&Packed::codes, &Packed::scales, &Packed::row_scales}, [&](const auto plane) {
    const Plane& expected = next.*plane;
    const Plane& actual = lower.packed.*plane;
    return actual.data == expected.data && actual.band_stride == expected.band_stride &&
           actual.run_stride == expected.run_stride && actual.run == expected.run;
  });
}

// Fills buffers.projected in as few GEMMs as it can: one, unless formats differ or the matrices are slices for TP.
void project_delta(const Linears& linears, const Bf16* inputs, const DeltaWeights& weights, DeltaRule& rule) {
  constexpr int kWholeTile = 64;  // see GemmKind::kLinear
  rule.beta_column = 2 * (weights.mixer.key_width() + weights.mixer.output_width());
  rule.decay_column =
      rule.beta_column + (lies_below(weights.beta, weights.decay) ? weights.beta.rows : round_up(weights.beta.rows, 8));
  rule.stride = round_up(rule.decay_column + round_up(weights.decay.rows, 8), kWholeTile);
  check(rule.stride <= rule.buffers.projected_columns, "the delta rule's heads fit the workspace");

  Gemm gemm{.weights = {weights.query},
            .inputs = inputs,
            .rows = rule.batch.rows,
            .outputs = rule.buffers.projected,
            .output_stride = rule.stride};
  std::size_t last = 0;
  int columns = weights.query.rows;
  for (const Matrix* matrix : {&weights.key, &weights.value, &weights.gate, &weights.beta, &weights.decay}) {
    if (Matrix& above = gemm.weights.at(last); lies_below(above, *matrix)) {
      above.rows += matrix->rows;
    } else if (last + 1 < gemm.weights.size() && above.rows % kWholeTile == 0) {
      gemm.weights.at(++last) = *matrix;
    } else {
      linears.run(gemm, linears.all_terms());
      columns = round_up(columns, 8);
      gemm.outputs = rule.buffers.projected + columns;
      gemm.weights = {*matrix};
      last = 0;
    }
    columns += matrix->rows;
  }
  linears.run(gemm, linears.all_terms());
  rule.beta_column += weights.first_head;
  rule.decay_column += weights.first_head;
}

DeltaRule describe_delta_rule(const Linears& linears, const DeltaWeights& weights, const KvLayer& states,
                              const Batch& batch) {
  return {.buffers = linears.memory().workspace.delta,
          .key_heads = weights.mixer.kv_heads,
          .value_heads = weights.mixer.query_heads,
          .scale = weights.mixer.scale,
          .taps = {weights.query_taps, weights.key_taps, weights.value_taps},
          .decay_rates = weights.decay_rates + weights.first_head,
          .decay_biases = weights.decay_biases + weights.first_head,
          .norm = weights.norm,
          .states = states.pages,
          .batch = batch};
}

void apply_to_chunks(Queue& queue, const DeltaRule& rule) {
  if (rule.batch.chunk_count > 0) {
    const DeltaCuts cuts = cut_delta_chunks(rule, queue.multiprocessors());
    prepare_delta_tiles(queue, rule);
    summarise_delta_segments(queue, rule, cuts);
    chain_delta_segments(queue, rule, cuts);
    scan_delta_tiles(queue, rule, cuts);
  }
}

}  // namespace

void apply_delta_rule(Queue& queue, const DeltaRule& rule) {
  decode_delta(queue, rule);
  apply_to_chunks(queue, rule);
}

void commit_drafts(const Linears& linears, const DeltaWeights& weights, const KvLayer& states, const Batch& batch) {
  linears.memory().check_own({weights.query_taps, weights.key_taps, weights.value_taps, weights.draft_inputs,
                              states.pages, batch.positions, batch.slots, batch.written_states});
  commit_delta_drafts(linears.queue(), describe_delta_rule(linears, weights, states, batch), weights.draft_inputs);
}

Branch run_delta_rule(const Linears& linears, const Bf16* inputs, const DeltaWeights& weights, const KvLayer& states,
                      const Batch& batch) {
  linears.memory().check_own({inputs, weights.query.start(), weights.key.start(), weights.value.start(),
                              weights.gate.start(), weights.query_taps, weights.key_taps, weights.value_taps,
                              weights.beta.start(), weights.decay.start(), weights.decay_rates, weights.decay_biases,
                              weights.norm.weight, weights.output.start(), states.pages, batch.positions, batch.chunks,
                              batch.read_states, batch.written_states});
  linears.check_rows(batch.rows);
  DeltaRule rule = describe_delta_rule(linears, weights, states, batch);
  project_delta(linears, inputs, weights, rule);
  if (linears.memory().dimensions.exact) {
    exact::apply_delta_rule(linears.queue(), rule, weights.draft_inputs);
    return linears.project_output(all_columns(weights.join, rule.buffers.outputs, batch.rows), batch.rows,
                                  weights.output, {});
  }
  if (batch.has_drafts) {
    decode_delta_drafts(linears.queue(), rule, weights.draft_inputs);
    apply_to_chunks(linears.queue(), rule);
  } else {
    apply_delta_rule(linears.queue(), rule);
  }
  return linears.project_output(rule.buffers.outputs, batch.rows, weights.output,
                                {rule.buffers.projected, std::size_t{1} * batch.rows * rule.stride});
}

}  // namespace moebius::cuda
