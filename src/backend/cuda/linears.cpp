#include "backend/cuda/linears.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

#include "backend/cuda/gemm_rules.h"
#include "backend/cuda/kernels/epilogues.h"

namespace moebius::cuda {
namespace {

int features_of(std::span<const Matrix> matrices) {
  return round_up(std::transform_reduce(matrices.begin(), matrices.end(), 0, std::plus(), std::mem_fn(&Matrix::rows)),
                  8);
}

}  // namespace

void Linears::check_rows(int rows) const {
  check(rows <= std::max(memory_.dimensions.max_tp_rows, memory_.dimensions.max_ep_rows),
        "the step's rows fit the workspace");
}

std::span<Bf16> Linears::all_terms() const {
  return {memory_.workspace.terms, std::size_t{1} * memory_.workspace.term_rows * memory_.dimensions.hidden};
}

void Linears::run(const Gemm& whole, std::span<Bf16> scratch) const {
  int first_feature = 0;
  for (std::span<const Matrix> rest = whole.weights; !rest.empty() && rest[0].rows > 0;) {
    const auto differs = [&](const Matrix& matrix) {
      return matrix.rows == 0 || matrix.packed.format != rest[0].packed.format;
    };
    const std::span alike(rest.begin(), std::ranges::find_if(rest, differs));
    Gemm gemm = whole;
    gemm.weights = {};
    std::ranges::copy(alike, gemm.weights.begin());
    gemm.output_stride = std::max(whole.output_stride, features_of(whole.weights));
    if (gemm.float_outputs != nullptr) {
      gemm.float_outputs += first_feature;
    } else {
      gemm.outputs += first_feature;
    }
    std::ignore = run_split(gemm, scratch, 1);
    first_feature += features_of(alike);
    rest = rest.subspan(alike.size());
  }
}

int Linears::run_split(Gemm gemm, std::span<Bf16> scratch, int max_splits) const {
  const Packed& packed = gemm.weights[0].packed;
  gemm.features = features_of(gemm.weights);
  gemm.depth = gemm.weights[0].columns;
  gemm.counter = memory_.workspace.tile_counter;
  Format format = packed.format;
  format.fp8_inputs = format.fp8_inputs &&
                      std::size_t{1} * gemm.rows * fp8_row_bytes(gemm.depth, packed.scales.run) <= scratch.size_bytes();
  const GemmChoice choice = choose_linear(queue_, {gemm.rows, gemm.features, gemm.depth, max_splits, format});
  if (choice.kernel == GemmKernel::kFp8) {
    narrow_rows(queue_, {gemm.inputs, gemm.rows, gemm.depth, packed.scales.run, scratch.data()});
    gemm.inputs = scratch.data();
  }
  run_gemm(queue_, gemm, choice);
  return choice.splits;
}

Branch Linears::project_output(const Bf16* inputs, int rows, const Matrix& output, std::span<Bf16> scratch,
                               const Bf16* bias) const {
  Bf16* terms = memory_.workspace.terms;
  // Few rows leave it too few tiles for the card, so it is cut by depth into terms.
  const int splits = run_split({.weights = {output}, .inputs = inputs, .rows = rows, .outputs = terms}, scratch,
                               std::min(kMaxSplits, memory_.workspace.term_rows / std::max(rows, 1)));
  if (bias != nullptr) {  // to each row's first term
    const int hidden = memory_.dimensions.hidden;
    finish_rows<Bf16>(queue_, {.inputs = terms,
                               .input_stride = splits * hidden,
                               .outputs = terms,
                               .output_stride = splits * hidden,
                               .rows = rows,
                               .parts = {RowPart{.columns = hidden, .bias = bias, .kept = {0, hidden}}}});
  }
  return {.terms = terms, .terms_per_row = splits};
}

}  // namespace moebius::cuda
