// The small operations of speculative decoding.
#include <algorithm>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/rows.h"

namespace moebius::cpu {

void CpuOps::guess_drafts(const Verifying& verifying, int pass) {
  for (int run = 0; run < verifying.count; ++run) {
    verifying.guess(run, pass);
  }
}

void CpuOps::place_drafts(const Verifying& verifying) {
  for (int run = 0; run < verifying.count; ++run) {
    verifying.place(run);
  }
}

void CpuOps::accept_drafts(const Verifying& verifying) {
  for (int run = 0; run < verifying.count; ++run) {
    verifying.accept(run);
  }
}

void CpuOps::scatter_rows(const Hidden& from, const std::int32_t* rows, const Hidden& to) {
  const int hidden = rank_.dimensions.hidden;
  for (int row = 0; row < from.rows; ++row) {
    if (rows[row] >= 0) {
      std::copy_n(row_of(from.normed, row, hidden), hidden, row_of(to.normed, rows[row], hidden));
      std::copy_n(row_of(from.residual, row, hidden), hidden, row_of(to.residual, rows[row], hidden));
    }
  }
}

void CpuOps::copy_rows(const RowCopy& copy) {
  const int hidden = rank_.dimensions.hidden;
  rank_.thread_pool.for_each(copy.rows, kLightRows, [&](int row, int thread) {
    const std::span values(rank_.workspace.scratch[thread].row, hidden);
    if (copy.from != nullptr) {
      std::ranges::transform(std::span(row_of(copy.from, row, copy.from_stride), hidden), values.begin(),
                             [](Bf16 value) { return to_float(value); });
    } else {
      std::copy_n(row_of(copy.from_residual, row, hidden), hidden, values.begin());
    }
    const auto write_residual_if = [&](bool is_normed) {
      if (copy.to_residual != nullptr && copy.residual_is_normed == is_normed) {
        std::ranges::copy(values, row_of(copy.to_residual, row, hidden));
      }
    };
    write_residual_if(false);
    if (copy.norm.weight != nullptr) {
      apply_norm(copy.norm, values);
    }
    write_residual_if(true);
    narrow(values, row_of(copy.to, row, copy.to_stride));
  });
}

void CpuOps::spread_logits(const LogitSpread& spread) {
  const int shard = rank_.dimensions.vocabulary_shard;
  rank_.thread_pool.run(spread.rows, [&](int row, int /*thread*/) {
    const float* scores = row_of(spread.scores, row, spread.width);
    std::transform(spread.columns, spread.columns + shard, row_of(spread.logits, row, shard),
                   [&](int column) { return column < 0 ? LogitSpread::kUnscored : scores[column]; });
  });
}

}  // namespace moebius::cpu
