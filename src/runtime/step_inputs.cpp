#include "runtime/step_inputs.h"

#include <algorithm>
#include <numeric>

#include "base/bump_allocator.h"

namespace moebius {
namespace {

constexpr std::size_t kAlignment = 16;

BatchInputs carve_batch(Carver& carver, const BatchShape& batch) {
  return {.positions = carver.take<std::int32_t>(batch.rows),
          .seats = carver.take<std::int32_t>(batch.rows),
          .chunks = carver.take<Chunk>(batch.chunks)};
}

// `tokens` is null for a batch that takes its rows from an earlier one.
void pack_batch(const StepPlan& plan, std::span<const std::int32_t> first_rows, const BatchShape& shape,
                const BatchInputs& batch, std::int32_t* tokens) {
  int decode_rows = 0;
  Chunk* chunk = batch.chunks;
  for (std::size_t i = 0; i < plan.segments.size(); ++i) {
    const Segment& segment = plan.segments[i];
    const std::int32_t row = first_rows[i];
    if (row == kNoRow) {
      continue;
    }
    std::iota(batch.positions + row, batch.positions + row + segment.length, segment.position);
    std::fill_n(batch.seats + row, segment.length, segment.seat);
    if (segment.length == 1) {
      ++decode_rows;
    } else {
      *chunk++ = {.first_row = row, .rows = segment.length};
    }
    if (tokens != nullptr && segment.first_token == Segment::kLastSampled) {
      tokens[row] = last_token_of(segment.seat);
    } else if (tokens != nullptr) {
      std::copy_n(&plan.tokens[segment.first_token], segment.length, tokens + row);
    }
  }
  for (int row = decode_rows; row < shape.decode_rows; ++row) {
    batch.positions[row] = kPadding;
    batch.seats[row] = 0;
    if (tokens != nullptr) {
      tokens[row] = 0;
    }
  }
}

}  // namespace

StepInputs carve_step_inputs(std::byte* base, const StepShape& shape, int layers, int rank) {
  const bool starts_tp = shape.tp_layers > 0;
  const bool ends_ep = shape.tp_layers < layers;
  const BatchShape& own = shape.ep[rank];
  Carver carver(base, kAlignment);
  StepInputs inputs;
  inputs.tokens = carver.take<std::int32_t>(starts_tp ? shape.tp.rows : own.rows);
  inputs.tp = carve_batch(carver, shape.tp);
  inputs.ep = carve_batch(carver, own);
  inputs.kept_rows = carver.take<std::int32_t>(starts_tp ? own.rows : 0);
  inputs.scored_count = ends_ep ? shape.draws[rank] : shape.logit_rows;
  inputs.scored_rows = carver.take<std::int32_t>(inputs.scored_count);
  inputs.homes = carver.take<Home>(shape.logit_rows);
  inputs.draw_count = carver.take<std::int32_t>(1);
  inputs.draws = carver.take<Draw>(shape.draws[rank]);
  inputs.bytes = carver.used_bytes();
  inputs.edit_words = carver.take<std::uint32_t>(0);
  return inputs;
}

std::size_t max_step_input_bytes(const Capacity& capacity) {
  // No step has this shape, but none needs more of anything.
  const int rows = std::max(capacity.tp_step_tokens, capacity.ep_step_tokens);
  const BatchShape batch{.rows = rows, .chunks = rows / 2};
  const StepShape shape{.tp_layers = capacity.layers,
                        .tp = batch,
                        .ep = {batch},
                        .logit_rows = capacity.ranks * capacity.scores_per_home,
                        .draws = {capacity.scores_per_home}};
  return carve_step_inputs(nullptr, shape, capacity.layers, 0).bytes +
         (capacity.edit_words_per_home * sizeof(std::uint32_t));
}

StepPacker::StepPacker(const Capacity& capacity, int rank)
    : layers_(capacity.layers), rank_(rank), tp_first_rows_(capacity.seats), ep_first_rows_(capacity.seats) {}

std::size_t StepPacker::pack(const StepPlan& plan, const StepShape& shape, std::byte* host) {
  const StepInputs inputs = carve_step_inputs(host, shape, layers_, rank_);
  const bool starts_tp = shape.tp_layers > 0;
  const bool ends_ep = shape.tp_layers < layers_;
  if (starts_tp) {
    place_segments(plan.segments, kEveryHome, shape.tp, tp_first_rows_);
    pack_batch(plan, tp_first_rows_, shape.tp, inputs.tp, inputs.tokens);
  }
  if (ends_ep) {
    place_segments(plan.segments, rank_, shape.ep[rank_], ep_first_rows_);
    pack_batch(plan, ep_first_rows_, shape.ep[rank_], inputs.ep, starts_tp ? nullptr : inputs.tokens);
  }
  if (starts_tp && ends_ep) {
    pack_kept_rows(plan, inputs);
  }
  return inputs.bytes + (pack_scores(plan, shape, inputs) * sizeof(std::uint32_t));
}

void StepPacker::pack_kept_rows(const StepPlan& plan, const StepInputs& inputs) const {
  for (std::size_t i = 0; i < plan.segments.size(); ++i) {
    if (ep_first_rows_[i] != kNoRow) {
      std::int32_t* rows = inputs.kept_rows + ep_first_rows_[i];
      std::iota(rows, rows + plan.segments[i].length, tp_first_rows_[i]);
    }
  }
}

// Under TP the rows of logits are in the plan's order. Under EP each home brings its own, and they are joined.
int StepPacker::pack_scores(const StepPlan& plan, const StepShape& shape, const StepInputs& inputs) const {
  const bool ends_ep = shape.tp_layers < layers_;
  std::fill_n(inputs.scored_rows, inputs.scored_count, 0);
  std::fill_n(inputs.homes, shape.logit_rows, Home{});
  PerRank first_joined{};
  std::exclusive_scan(shape.draws.begin(), shape.draws.end(), first_joined.begin(), 0);

  PerRank drawn{};
  int edit_words = 0;
  for (std::size_t i = 0; i < plan.scores.size(); ++i) {
    const Score& score = plan.scores[i];
    const Segment& segment = plan.segments[score.segment];
    const Home home{.rank = segment.home, .index = drawn[segment.home]++};
    if (ends_ep) {
      inputs.homes[first_joined[home.rank] + home.index] = home;
    } else {
      inputs.homes[i] = home;
      inputs.scored_rows[i] = tp_first_rows_[score.segment] + score.offset;
    }
    if (home.rank != rank_) {
      continue;
    }
    if (ends_ep) {
      inputs.scored_rows[home.index] = ep_first_rows_[score.segment] + score.offset;
    }
    inputs.draws[home.index] = {.sampling = score.sampling,
                                .position = segment.position + score.offset,
                                .given = score.given.value_or(kSample),
                                .seat = score.given ? -1 : segment.seat,
                                .edits = score.edits};
    inputs.draws[home.index].edits.first_word = edit_words;
    std::copy_n(plan.edit_words.begin() + score.edits.first_word, score.edits.words(), inputs.edit_words + edit_words);
    edit_words += score.edits.words();
  }
  *inputs.draw_count = drawn[rank_];
  return edit_words;
}

}  // namespace moebius
