#include "backend/cpu/cpu_ops.h"

#include <algorithm>
#include <span>

#include "backend/cpu/project.h"
#include "backend/cpu/rows.h"

namespace moebius::cpu {

void CpuOps::add_norm(const AddNorm& step) {
  rank_.thread_pool.for_each(step.hidden.rows, kLightRows, [&](int row, int thread) {
    const std::span sum(rank_.workspace.scratch[thread].row, rank_.dimensions.hidden);
    sum_terms(step.branch, row, sum);
    if (rank_.dimensions.exact) {
      std::ranges::transform(sum, sum.begin(), [](float value) { return to_float(to_bf16(value)); });
    }
    add_and_norm(step, row, sum);
  });
}

void CpuOps::select_rows(const Hidden& from, const std::int32_t* rows, const Hidden& to) {
  const int hidden = rank_.dimensions.hidden;
  rank_.thread_pool.for_each(to.rows, kLightRows, [&](int row, int /*thread*/) {
    std::copy_n(row_of(from.normed, rows[row], hidden), hidden, row_of(to.normed, row, hidden));
    if (to.residual != nullptr) {
      std::copy_n(row_of(from.residual, rows[row], hidden), hidden, row_of(to.residual, row, hidden));
    }
  });
}

void CpuOps::select_indices(const std::int32_t* from, const std::int32_t* rows, int count, int width,
                            std::int32_t* to) {
  for (int row = 0; row < count; ++row) {
    std::copy_n(row_of(from, rows[row], width), width, row_of(to, row, width));
  }
}

void CpuOps::logits(const Bf16* inputs, int rows, const Matrix& head, float scale, float* logits) {
  project(rank_, inputs, rows, head, 32, [&](int row, int column, std::span<const float> values) {
    std::ranges::transform(values, row_of(logits, row, head.rows) + column, [scale](float x) { return scale * x; });
  });
}

void CpuOps::write_table(std::int32_t* table, const TableWrite* writes, int count) {
  for (const TableWrite& write : std::span(writes, count)) {
    table[write.index] = write.value;
  }
}

void CpuOps::fill(const DummyFill& fill) {
  rank_.thread_pool.for_each(fill.rows.count, 64, [&](int row, int /*thread*/) {
    if (fill.packed.format.is_quantized()) {
      kernels().fill_packed_row(fill, row);
    } else {
      kernels().fill_row(fill, fill.rows.first + row, row_of(fill.data, row, fill.columns.count));
    }
  });
}

}  // namespace moebius::cpu
