#include "schedule/step_builder.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

// A step in mid-switch obeys both budgets.
int token_budget(const Capacity& capacity, int tp_layers, Layout layout) {
  const int budget = layout == Layout::kTp ? capacity.tp_step_tokens : capacity.ep_step_tokens;
  return has_layer_in(layout, tp_layers, capacity.layers) ? budget : std::numeric_limits<int>::max();
}

}  // namespace

StepBuilder::StepBuilder(const Capacity& capacity, int tp_layers, std::size_t expected_segments)
    : tp_tokens_left_(token_budget(capacity, tp_layers, Layout::kTp)) {
  plan.tp_layers = tp_layers;
  plan.segments.reserve(expected_segments);
  plan.scores.reserve(expected_segments);
  scored.reserve(expected_segments);
  std::fill_n(ep_tokens_left_.begin(), capacity.ranks, token_budget(capacity, tp_layers, Layout::kEp));
  scores_left_.fill(capacity.scores_per_home);
  edit_words_left_.fill(capacity.edit_words_per_home);
}

int StepBuilder::rows_that_fit(const Sequence& sequence, int home, int position) const {
  int ready = sequence.ready_rows();
  if (sequence.has_edits() && ready >= sequence.prompt_tokens) {
    const std::optional<LogitEdits> edits = sequence.next_edits();
    ready -= edits && !sequence.awaits_turn && edits->words() <= edit_words_left_[home] ? 0 : 1;
  }
  // Every row from `scored` on wants its logits.
  const int end = std::min(ready, sequence.scored + scores_left_[home]);
  return std::min({end - position, tp_tokens_left_, ep_tokens_left_[home]});
}

bool StepBuilder::is_full() const { return tp_tokens_left_ == 0 || std::ranges::max(ep_tokens_left_) == 0; }

void StepBuilder::add(Sequence& sequence, int rows) {
  check(rows > 0 && rows <= rows_that_fit(sequence), "Within budget: a segment fits its step");
  const int position = sequence.cached;
  const int end = position + rows;
  const auto index = static_cast<int>(plan.segments.size());

  Segment& segment = plan.segments.emplace_back(sequence.seat, sequence.home, position, rows);
  if (end <= static_cast<int>(sequence.tokens.size())) {
    segment.first_token = static_cast<int>(plan.tokens.size());
    plan.tokens.insert(plan.tokens.end(), sequence.tokens.begin() + position, sequence.tokens.begin() + end);
  } else {
    check(rows == 1 && position == sequence.scored, "Unseen token: only a decode reads the token last sampled");
  }

  for (; sequence.scored < end; ++sequence.scored) {
    Score& score = plan.scores.emplace_back(index, sequence.scored - position, std::nullopt, sequence.sampling);
    if (sequence.scored + 1 < sequence.prompt_tokens) {
      score.given = sequence.tokens[sequence.scored + 1];
    } else if (sequence.has_edits()) {
      add_edits(sequence, score.edits);
    }
    scored.push_back(&sequence);
    --scores_left_[sequence.home];
  }
  if (sequence.routes) {
    sequence.routes->add_planned(position, rows, rows_, awaited_routes);
  }
  rows_ += rows;
  sequence.cached = end;
  tp_tokens_left_ -= rows;
  ep_tokens_left_[sequence.home] -= rows;
}

void StepBuilder::add_edits(Sequence& sequence, LogitEdits& edits) {
  edits = *sequence.next_edits();
  edits.first_word = static_cast<int>(plan.edit_words.size());
  edit_words_left_[sequence.home] -= edits.words();
  if (const std::optional<TokenMask> mask = std::exchange(sequence.mask, std::nullopt)) {
    plan.edit_words.insert(plan.edit_words.end(), mask->begin(), mask->end());
  } else if (sequence.free_tokens > 0) {
    --sequence.free_tokens;
  }
  if (edits.tokens > 0) {
    plan.edit_words.resize(edits.first_word + edits.words());
    const std::span list = sequence.edits->list();
    std::memcpy(&plan.edit_words[edits.first_word + edits.mask_words], list.data(), list.size_bytes());
  }
}

}  // namespace moebius
