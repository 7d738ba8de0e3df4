#include "layout/step_shape.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

void add_segment(BatchShape& batch, const Segment& segment) {
  batch.rows += segment.length;
  if (segment.decodes()) {
    batch.decode_rows += segment.length;
  } else {
    ++batch.chunks;
  }
}

void check_segment(const Segment& segment, const StepPlan& plan, const Capacity& capacity) {
  check(segment.slot >= 0 && segment.slot < capacity.slots, "a segment's slot exists");
  check(segment.owner >= 0 && segment.owner < capacity.ranks, "a segment's owner exists");
  check(segment.position >= 0 && segment.length > 0 && segment.position + segment.length <= capacity.max_request_tokens,
        "a segment lies within the longest request");
  check(segment.first_token == Segment::kLastSampled
            ? segment.decodes()
            : segment.first_token >= 0 &&
                  segment.first_token + segment.length - segment.drafts <= std::ssize(plan.tokens),
        "a segment's tokens are in the plan");
}

// Returns how many drafts they have.
int check_verifications(const StepPlan& plan, const Capacity& capacity) {
  int drafts = 0;
  for (int last = -1; const Verification& verification : plan.verifications) {
    check(verification.segment > std::exchange(last, verification.segment) && last < std::ssize(plan.segments),
          "verifications name segments of the step, in order");
    const Segment& segment = plan.segments[verification.segment];
    check(segment.decodes() && capacity.max_drafts > 0 && segment.drafts <= capacity.max_drafts &&
              (segment.drafts == 0 || segment.read_state == segment.written_state),
          "only a decode has drafts, within the limit and in one state");
    for (int offset = 0; offset <= segment.drafts; ++offset) {
      const LogitsRow& row =
          plan.logits_rows.at(offset == 0 ? verification.logits_row : verification.draft_logits_row + offset - 1);
      check(row.segment == verification.segment && row.offset == offset && !row.given &&
                !row.processors.counts_last_sampled,
            "every row of a verification is sampled, by rules that the host knows");
    }
    drafts += segment.drafts;
  }
  return drafts;
}

int next_graph_size(int size) {
  if (size < 32) {
    return size + std::min(size, 8);
  }
  return size + static_cast<int>(std::bit_floor(static_cast<unsigned>(size)) / 8);  // pads by an eighth at most
}

}  // namespace

StepShape shape_of(const StepPlan& plan, const Capacity& capacity) {
  const bool has_tp = plan.tp_layers > 0;
  const bool has_ep = plan.tp_layers < capacity.layers;
  check(plan.tp_layers >= 0 && plan.tp_layers <= capacity.layers && (!has_tp || capacity.runs(Layout::kTp)) &&
            (!has_ep || capacity.runs(Layout::kEp)),
        "a step is in a layout that the deployment runs");
  check(!plan.segments.empty() && std::ssize(plan.segments) <= capacity.slots, "a step has one segment a slot at most");

  StepShape shape{.tp_layers = plan.tp_layers, .logit_rows = static_cast<int>(plan.logits_rows.size())};
  int drafts = 0;
  for (const Segment& segment : plan.segments) {
    check_segment(segment, plan, capacity);
    drafts += segment.drafts;
    if (has_tp) {
      add_segment(shape.tp, segment);
    }
    if (has_ep) {
      add_segment(shape.ep[segment.owner], segment);
    }
  }
  check(check_verifications(plan, capacity) == drafts, "every draft is verified");
  shape.has_drafts = drafts > 0;
  check(drafts == 0 ||
            std::max(shape.tp.decode_rows, std::ranges::max(shape.ep, {}, &BatchShape::decode_rows).decode_rows) <=
                capacity.rows_with_drafts,
        "a step with drafts keeps to its limit of decode rows");
  PerRank processor_words{};
  for (const LogitsRow& logits_row : plan.logits_rows) {
    check(logits_row.segment >= 0 && logits_row.segment < std::ssize(plan.segments) && logits_row.offset >= 0 &&
              logits_row.offset < plan.segments[logits_row.segment].length,
          "a score names a row of the step");
    check(logits_row.processors.first_word + logits_row.processors.words() <=
              std::ssize(plan.processor_words) + plan.late_words,
          "a score's logits processors are in the plan");
    ++shape.samples[plan.segments[logits_row.segment].owner];
    processor_words[plan.segments[logits_row.segment].owner] += logits_row.processors.words();
  }
  check(shape.tp.rows <= capacity.tp_step_tokens, "a step keeps to TP's token budget");
  for (int rank = 0; rank < capacity.ranks; ++rank) {
    check(shape.ep[rank].rows <= capacity.ep_step_tokens, "a step keeps to EP's token budget");
    check(shape.samples[rank] <= capacity.logits_rows_per_rank, "an owner's logits rows fit its buffer");
    check(processor_words[rank] <= capacity.processor_words_per_rank, "an owner's logits processors fit its inputs");
  }
  return shape;
}

std::vector<int> graph_sizes(const Capacity& capacity, Layout layout, bool with_drafts) {
  if (!capacity.runs(layout) || (with_drafts && capacity.rows_with_drafts < 2)) {
    return {};
  }
  const int decodes = layout == Layout::kTp ? std::min(capacity.slots, capacity.tp_step_tokens)
                                            : std::min(capacity.slots_per_rank, capacity.ep_step_tokens);
  const int limit = with_drafts ? capacity.rows_with_drafts : decodes;
  std::vector<int> sizes;
  for (int size = with_drafts ? 2 : 1; size < limit; size = next_graph_size(size)) {
    sizes.push_back(size);
  }
  sizes.push_back(limit);
  return sizes;
}

StepShape graph_shape(const Capacity& capacity, Layout layout, int size, bool with_drafts) {
  const BatchShape batch{.rows = size, .decode_rows = size};
  StepShape shape{.tp_layers = tp_layers_of(layout, capacity.layers), .has_drafts = with_drafts};
  if (layout == Layout::kTp) {
    shape.tp = batch;
    shape.logit_rows = size;
  } else {
    std::fill_n(shape.ep.begin(), capacity.ranks, batch);
    shape.logit_rows = size * capacity.ranks;
  }
  std::fill_n(shape.samples.begin(), capacity.ranks, std::min(size, capacity.logits_rows_per_rank));
  return shape;
}

std::optional<int> pick_graph(const StepShape& shape, const Capacity& capacity, Layout layout,
                              std::span<const int> sizes) {
  int chunks = shape.tp.chunks;
  int rows = layout == Layout::kTp ? std::max(shape.tp.rows, shape.logit_rows) : std::ranges::max(shape.samples);
  for (const BatchShape& batch : shape.ep) {
    chunks += batch.chunks;
    rows = std::max(rows, batch.rows);
  }
  const auto size = std::ranges::lower_bound(sizes, rows);
  if (shape.tp_layers != tp_layers_of(layout, capacity.layers) || chunks > 0 || shape.logit_rows == 0 ||
      size == sizes.end()) {
    return std::nullopt;
  }
  return static_cast<int>(size - sizes.begin());
}

void place_segments(std::span<const Segment> segments, int owner, const BatchShape& batch,
                    std::span<std::int32_t> first_rows) {
  int decode_row = 0;
  int chunk_row = batch.decode_rows;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    int& next = segment.decodes() ? decode_row : chunk_row;
    first_rows[i] =
        owner == kEveryOwner || owner == segment.owner ? std::exchange(next, next + segment.length) : kNoRow;
  }
}

}  // namespace moebius
