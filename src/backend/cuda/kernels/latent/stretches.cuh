// How the kernels that go through the cache share out their work, evenly for one long request or many short ones.
//
// A unit is some rows that read the same tokens, a few at each step. The steps of all units are laid end to end and cut
// into equal stretches, one for each row of the grid. So the grid does not depend on the rows' positions.
#pragma once

#include "backend/cuda/kernels/latent/latent.h"
#include "backend/cuda/kernels/reduce.cuh"

namespace moebius::cuda::latent {

// A chunk's units are numbered from the run's rows before it / most_rows + the run's chunks before it, which leaves at
// most one number unused for each and lets a thread find its chunk by bisection.
struct Units {
  Run run;
  int most_rows = 1;  // more only in chunks

  constexpr int count() const { return (run.rows.count / most_rows) + (most_rows > 1 ? run.chunks.count : 0); }

  // None if the number is unused.
  __device__ Range rows(const Batch& batch, int unit) const {
    if (most_rows == 1) {
      return {run.rows.first + unit, 1};
    }
    const Chunk* chunks = batch.chunks + run.chunks.first;
    const auto first_row = [&](int chunk) { return max(chunks[chunk].first_row, run.rows.first); };
    const auto first_unit = [&](int chunk) { return ((first_row(chunk) - run.rows.first) / most_rows) + chunk; };
    int low = 0;
    for (int high = run.chunks.count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_unit(middle) <= unit) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const int first = first_row(low) + ((unit - first_unit(low)) * most_rows);
    const int end = min(chunks[low].first_row + chunks[low].rows, run.rows.end());
    return {first, max(min(most_rows, end - first), 0)};
  }
};

// The tokens of the last of these rows, its own among them. Padding has none.
__device__ inline int context_of(const Batch& batch, Range rows) {
  static_assert(kPadding == -1);
  return rows.count == 0 ? 0 : batch.positions[rows.end() - 1] + 1;
}

// A unit that has any steps takes kOverhead more, for starting and finishing it.
template <int kOverhead>
__device__ int padded_steps(int steps) {
  return steps == 0 ? 0 : steps + kOverhead;
}

struct Piece {
  int unit = 0;
  Range steps;
};

// What is left of a stretch.
template <int kOverhead>
struct Walk {
  int unit;
  int skipped;  // steps of that unit
  int left;     // from its start

  // Has no steps if the stretch is over.
  template <typename StepsOf>
  __device__ Piece next(StepsOf steps_of) {
    Piece piece;
    while (left > 0 && piece.steps.count == 0) {
      const int steps = steps_of(unit);
      piece = {unit++, {skipped, max(min(left, steps) - skipped, 0)}};
      left -= padded_steps<kOverhead>(steps);
      skipped = 0;
    }
    return piece;
  }
};

// `StepsOf` gives a unit's steps.
template <int kOverhead, typename StepsOf>
class Stretch {
 public:
  __device__ Stretch(int units, StepsOf steps_of) : steps_of_(steps_of) {
    __shared__ int2 found;
    const int each = ceil_div(units, blockDim.x);
    own_units_.first = min(static_cast<int>(threadIdx.x) * each, units);
    own_units_.count = min(each, units - own_units_.first);
    int own_length = 0;
    for (int unit = own_units_.first; unit < own_units_.end(); ++unit) {
      own_length += padded(steps_of_(unit));
    }
    const Scan scan = scan_block(own_length);
    own_start_ = scan.before;
    length_ = max(ceil_div(scan.total, gridDim.y), 1);
    begin_ = min(static_cast<int>(blockIdx.y) * length_, scan.total);
    end_ = min(begin_ + length_, scan.total);
    if (own_start_ <= begin_ && begin_ < own_start_ + own_length) {
      for_own_units([&](int unit, int start, int steps) {
        if (start <= begin_ && begin_ < start + padded(steps)) {
          found = {unit, start};
        }
      });
    }
    __syncthreads();
    first_ = begin_ < end_ ? found : int2{0, end_};
  }

  // Calls visit(unit, the stretches that have its steps) for every unit, in some thread of the block.
  template <typename Visit>
  __device__ void survey(Visit visit) const {
    for_own_units([&](int unit, int start, int steps) {
      const int first = start / length_;
      visit(unit, Range{first, steps == 0 ? 0 : ((start + steps - 1) / length_) - first + 1});
    });
  }

  __device__ Walk<kOverhead> walk() const { return {first_.x, begin_ - first_.y, end_ - first_.y}; }

  // Calls visit(unit, steps) in all threads, for each piece of a unit that this stretch has.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    Walk<kOverhead> rest = walk();
    for (Piece piece; (piece = rest.next(steps_of_)).steps.count > 0;) {
      visit(piece.unit, piece.steps);
    }
  }

 private:
  __device__ static int padded(int steps) { return padded_steps<kOverhead>(steps); }

  template <typename Visit>
  __device__ void for_own_units(Visit visit) const {
    for (int unit = own_units_.first, start = own_start_; unit < own_units_.end(); ++unit) {
      const int steps = steps_of_(unit);
      visit(unit, start, steps);
      start += padded(steps);
    }
  }

  StepsOf steps_of_;
  Range own_units_;  // the thread's
  int own_start_;
  int length_;  // of every stretch
  int begin_;
  int end_;
  int2 first_;  // the unit in which it begins, and where that starts
};

}  // namespace moebius::cuda::latent
